// What torch.cuda.CUDAGraph keeps besides the driver's graph: memory, and the states of generators.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "generator.h"

namespace
{

struct Graph {
    struct Drawing {
        uint64_t count = 0; // in one launch
        Place at_launch;
    };

    void *captured = nullptr;
    bool is_invalid = false, registers_lazily = false;
    std::vector<void *> blocks; // allocated during the capture
    std::deque<std::function<void()>> operators;
    std::map<std::shared_ptr<Place>, Drawing> drawings;

    void add(std::function<void()> work)
    {
        const std::function<void()> *kept = &operators.emplace_back(std::move(work));
        const auto call = [](const void *pointer, bool) {
            (**static_cast<const std::function<void()> *const *>(pointer))();
        };
        doubles_enqueue(reinterpret_cast<void *>(doubles_stream), call, static_cast<const void *>(&kept),
                        sizeof(void *));
    }

    // Gives the place of a draw, as of the latest launch.
    std::function<Place()> draw(const std::shared_ptr<Place> &state, uint64_t count)
    {
        TORCH_CHECK(registers_lazily || drawings.contains(state),
                    "Attempt to increase offset for a CUDA generator not in capture mode.");
        Drawing *drawing = &drawings[state];
        const uint64_t before = std::exchange(drawing->count, drawing->count + count);
        return [=] { return Place{drawing->at_launch.seed, drawing->at_launch.offset + before}; };
    }

    void launch()
    {
        using Update = std::pair<Drawing *, Place>;
        const auto apply = [](const void *update, bool) {
            static_cast<const Update *>(update)->first->at_launch =
                static_cast<const Update *>(update)->second;
        };
        for (auto &[state, drawing] : drawings) {
            const Update update(&drawing, *state);
            doubles_defer(doubles_node_of(apply, &update, sizeof update));
            state->offset += drawing.count;
        }
        doubles_launch_graph(captured);
    }
};

thread_local Graph *capturing = nullptr;

// Moves a generator on, in whole blocks of four.
inline std::function<Place()> draw(const std::shared_ptr<Place> &state, int64_t count)
{
    const uint64_t rounded = (count + 3) / 4 * 4;
    if (capturing) return capturing->draw(state, rounded);
    const Place place{state->seed, std::exchange(state->offset, state->offset + rounded)};
    return [=] { return place; };
}

} // namespace
