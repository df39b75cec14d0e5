/* Follows where a program's tensors lie from run to run, and tells its kernels. */
#include "runtime/cuda/parts.h"

enum {
    MOVES_BEFORE_COPYING = 3,
    RUNS_TO_FORGIVE = 32, /* a tensor that then moves again starts from nothing */
    TRIAL_COPY_BYTES = 1 << 20,
};

void ws_gpu_unsettle(ws_gpu_program *program)
{
    program->settled = program->captured = false;
}

void ws_gpu_start_over(ws_gpu_program *program, bool trial)
{
    int64_t room = trial ? TRIAL_COPY_BYTES : 0;
    program->bases[program->workspace_base] = NULL;
    WS_EACH (slot, program->slots) {
        slot->address = NULL;
        slot->moves = slot->still_runs = 0;
        slot->copied = slot->use.frozen && slot->use.movable && slot->bytes < room;
        if (slot->copied) room -= slot->bytes;
    }
    program->report.captures = program->report.replays = 0;
}

static void follow(ws_gpu_program *program, ws_gpu_slot *slot, void *address)
{
    bool moved = slot->use.frozen && !program->is_sized && address != slot->address;
    slot->still_runs = moved ? 0 : slot->still_runs + (slot->still_runs < RUNS_TO_FORGIVE);
    slot->moves = slot->still_runs == RUNS_TO_FORGIVE
                      ? 0
                      : slot->moves + (moved && slot->address && slot->moves < MOVES_BEFORE_COPYING);
    slot->address = address;
    if (slot->copied) return;
    slot->copied =
        slot->use.movable && (slot->moves == MOVES_BEFORE_COPYING || (uintptr_t)address % WS_CUDA_ALIGNMENT);
    if (moved || slot->copied) ws_gpu_unsettle(program);
}

int64_t ws_gpu_prepare(ws_gpu_program *program, const ws_bindings *bindings)
{
    if (program->is_sized && !ws_gpu_resize(program, bindings->symbols)) return -1;
    int64_t bytes = program->fixed_bytes;
    program->report.copied_slots = 0;
    WS_EACH (slot, program->slots) {
        follow(program, slot, bindings->buffers[slot->slot]);
        if (!slot->copied) continue;
        slot->copy_at = bytes;
        bytes += ws_round_up(slot->bytes, WS_WORKSPACE_ALIGNMENT);
        program->report.copied_slots++;
    }
    return program->report.workspace_bytes = bytes;
}

void *ws_gpu_uploaded(const ws_gpu_program *program, int64_t *bytes)
{
    *bytes = program->copies_at;
    return program->mail;
}

static ws_copy_list list_copies(const ws_gpu_program *program, int64_t at, bool inward)
{
    ws_copy_list list = {at, 0, 0};
    for (size_t i = 0; program->report.copied_slots && i < program->slots.count; i++) {
        const ws_gpu_slot *slot = &program->slots.items[i];
        if (!slot->copied || !(inward ? slot->use.input : slot->use.written)) continue;
        uint64_t *words = (uint64_t *)((char *)program->mail + at) + WS_COPY_WORDS * list.count++;
        words[!inward] = (uintptr_t)program->bases[slot->slot];
        words[inward] = (uintptr_t)slot->address;
        words[2] = (uint64_t)slot->bytes;
        if (slot->bytes > list.largest) list.largest = slot->bytes;
    }
    return list;
}

void ws_gpu_fill_mail(ws_gpu_program *program, char *workspace, ws_copy_list *in, ws_copy_list *out)
{
    void **bases = program->bases;
    if (bases[program->workspace_base] != workspace) ws_gpu_unsettle(program);
    bases[program->workspace_base] = workspace;
    WS_EACH (slot, program->slots)
        bases[slot->slot] = slot->copied ? workspace + slot->copy_at : slot->address;
    for (size_t i = 0; i < program->partition.transfers.count; i++)
        bases[program->partition.slot_count + (int64_t)i] = workspace + program->transfers_at[i];
    WS_EACH (entry, program->relocations)
        program->mail->table[entry->word] = (uintptr_t)bases[entry->base] + (uint64_t)entry->offset;
    *in = list_copies(program, program->copies_at, true);
    *out = list_copies(program, ws_end_of_copies(in), false);
    program->mail->failed = 0;
}
