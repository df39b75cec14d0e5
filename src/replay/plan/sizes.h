/* Lets one plan serve sizes that vary.
 *
 * A watch that follows sizes makes an ordinary plan, which is then described as an example (sizes/example.h).
 * Its given numbers are the layouts of the old tensors, and the integers that Python passed to PyTorch. The
 * rest are the sizes that Python read, those in each call, and all in the graph and the effects. A few plans
 * with one skeleton form a family, and the latest then serves that family's domain.
 *
 * What Python does with a size needs no fit. Its arithmetic is repeated and its comparisons are guards, as
 * for any number, and any other use pins the size, which puts it in the skeleton. */
#pragma once

#include "replay/plan/plan.h"
#include "sizes/family.h"

/* A guard whose numbers start at this place in the example. */
typedef struct {
    int guard;
    size_t at;
} ws_given;

/* An object of the effects. */
typedef struct {
    PyObject **address; /* which borrows `model` or `resized` */
    PyObject *model, *resized;
    size_t at, end;
} ws_plan_part;

typedef struct ws_plan_sizes {
    ws_example calls; /* the watch's */
    bool must_not_vary;
    ws_example example;
    PyObject *leaves;
    WS_ARRAY(ws_given) givens;
    WS_ARRAY(ws_plan_part) parts;
    size_t graph_at;
    ws_family family;
    int64_t present[WS_MAX_SYMBOLS]; /* the symbols that the graph and the effects have */
} ws_plan_sizes;

static inline bool ws_is_sized(const ws_plan *plan)
{
    return plan->sizes && plan->sizes->family.is_fitted;
}

/* For a complete plan. `constants` is a dict by register. */
int ws_describe_plan(ws_plan *plan, PyObject *constants);
/* Whether a plan in the list, which has the latest first, now serves the sizes of `plan` too. If not, `plan`
 * may have become sized, and have taken its examples out of the list. */
int ws_generalise(PyObject *plans, ws_plan *plan);

/* While guards are checked. NULL, with no exception, if the earlier ones do not give it. */
PyObject *ws_predict_size(ws_plan *plan, const ws_guard *guard);
/* Once they hold. 1 if the plan now has the call's sizes, or 0 if it does not serve them. */
int ws_resize_plan(ws_plan *plan, bool checks_domain);
void ws_free_plan_sizes(ws_plan_sizes *sizes);
