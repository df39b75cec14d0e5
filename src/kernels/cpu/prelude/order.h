/* Sorting and selection of one row of keys, for the IR's ORDER.
 *
 * Which of several equal keys a selection keeps depends on how it moves them. PyTorch's topk and sort use
 * the heap selection, introselect and introsort of GCC's C++ library, so these make the same comparisons and
 * the same moves, and any change to them changes results. */
#ifndef WS_PRELUDE_ORDER_H
#define WS_PRELUDE_ORDER_H

typedef struct {
    int64_t key, place;
} ws_item;

enum { WS_SHORT_RUN = 16, WS_FEW_OF_MANY = 64 };

static inline void ws_swap(ws_item *a, ws_item *b)
{
    const ws_item held = *a;
    *a = *b;
    *b = held;
}

static void ws_insertion_sort(ws_item *items, int64_t count)
{
    for (int64_t next = 1; next < count; next++) {
        const ws_item held = items[next];
        int64_t at = next;
        for (; at > 0 && held.key < items[at - 1].key; at--)
            items[at] = items[at - 1];
        items[at] = held;
    }
}

/* Stable. Returns whichever of the two arrays holds the result. */
static ws_item *ws_merge_sort(ws_item *from, ws_item *to, int64_t count)
{
    enum { RUN = 4 };
    for (int64_t start = 0; start < count; start += RUN)
        ws_insertion_sort(from + start, count - start < RUN ? count - start : RUN);
    for (int64_t run = RUN; run < count; run *= 2) {
        for (int64_t start = 0; start < count; start += 2 * run) {
            const int64_t middle = start + run < count ? start + run : count;
            const int64_t end = middle + run < count ? middle + run : count;
            int64_t left = start, right = middle, at = start;
            while (left < middle && right < end) { /* without a branch on the keys */
                const int64_t takes_right = from[right].key < from[left].key;
                to[at++] = from[left + ((right - left) & -takes_right)];
                right += takes_right;
                left += 1 - takes_right;
            }
            const int64_t rest = left < middle ? left : right;
            __builtin_memcpy(to + at, from + rest, (end - at) * sizeof *to);
        }
        ws_item *const emptied = from;
        from = to;
        to = emptied;
    }
    return from;
}

/* In a heap with the greatest on top, the hole sinks to a leaf, and `held` then rises from there. */
static void ws_fill_hole(ws_item *heap, int64_t count, int64_t hole, ws_item held)
{
    const int64_t top = hole;
    for (int64_t child = 2 * hole + 1; child < count; hole = child, child = 2 * child + 1) {
        child += child + 1 < count && heap[child + 1].key >= heap[child].key;
        heap[hole] = heap[child];
    }
    for (; hole > top && heap[(hole - 1) / 2].key < held.key; hole = (hole - 1) / 2)
        heap[hole] = heap[(hole - 1) / 2];
    heap[hole] = held;
}

static void ws_replace_top(ws_item *heap, int64_t count, ws_item *other)
{
    const ws_item held = *other;
    *other = *heap;
    ws_fill_hole(heap, count, 0, held);
}

/* Leaves the `wanted` least in front, as a heap, or in order if `sorts`. */
static void ws_heap_select(ws_item *items, int64_t count, int64_t wanted, int sorts)
{
    for (int64_t parent = wanted / 2; parent-- > 0;)
        ws_fill_hole(items, wanted, parent, items[parent]);
    for (int64_t at = wanted; at < count; at++)
        if (items[at].key < items->key) ws_replace_top(items, wanted, items + at);
    while (sorts && --wanted > 0)
        ws_replace_top(items, wanted, items + wanted);
}

/* Around the median of three, which goes first. Returns where the greater part starts. */
static int64_t ws_partition(ws_item *items, int64_t count)
{
    ws_item *a = items + 1, *b = items + count / 2, *c = items + count - 1;
    if (a->key < b->key)
        ws_swap(items, b->key < c->key ? b : a->key < c->key ? c : a);
    else
        ws_swap(items, a->key < c->key ? a : b->key < c->key ? c : b);
    for (int64_t low = 1, high = count - 1;; ws_swap(items + low++, items + high--)) {
        while (items[low].key < items->key)
            low++;
        while (items->key < items[high].key)
            high--;
        if (low >= high) return low;
    }
}

static inline int ws_most_partitions(int64_t count)
{
    return 2 * (63 - __builtin_clzll(count | 1));
}

/* Puts the item of this rank in its place, with none greater before it. */
static void ws_introselect(ws_item *items, int64_t count, int64_t rank)
{
    for (int depth = ws_most_partitions(count); count > 3; depth--) {
        if (!depth) {
            ws_heap_select(items, count, rank + 1, 0);
            ws_swap(items, items + rank);
            return;
        }
        const int64_t cut = ws_partition(items, count);
        count = cut <= rank ? count - cut : cut;
        if (cut <= rank) items += cut, rank -= cut;
    }
    ws_insertion_sort(items, count);
}

static void ws_introsort(ws_item *items, int64_t count, int depth)
{
    while (count > WS_SHORT_RUN && depth) {
        const int64_t cut = ws_partition(items, count);
        ws_introsort(items + cut, count - cut, --depth);
        count = cut;
    }
    if (count > WS_SHORT_RUN)
        ws_heap_select(items, count, count, 1);
    else
        ws_insertion_sort(items, count);
}

/* `method` is ORDER's attr. `items` has room for twice `count`. */
WS_OUTLINE void ws_order(const int64_t *keys, int64_t count, int64_t *places, int64_t wanted, int method,
                         ws_item *items)
{
    for (int64_t at = 0; at < count; at++)
        items[at] = (ws_item){keys[at], at};
    if (method == 0) {
        items = ws_merge_sort(items, items + count, count);
    } else if (method == 3) {
        ws_introsort(items, count, ws_most_partitions(count));
    } else if (wanted * WS_FEW_OF_MANY <= count) {
        ws_heap_select(items, count, wanted, 1);
    } else {
        ws_introselect(items, count, wanted - 1);
        if (method == 1) ws_introsort(items, wanted - 1, ws_most_partitions(wanted - 1));
    }
    for (int64_t at = 0; at < wanted; at++)
        places[at] = items[at].place;
}

#endif
