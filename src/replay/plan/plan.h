/* A plan does what one watched call did, for any later call whose guards pass.
 *
 * Guards walk from the arguments and the function to every object that the call read, and leave each in the
 * register that has the guard's number. Effects are calls on registers, which make tensors and results and
 * store them. Neither holds an object of the user's between calls.
 *
 * Between the effects, a whole step's plan runs its graph's program. A region's pastes its graph into the
 * session's. */
#pragma once
#include "capture/execute/executable.h"
#include "capture/tape/template.h"
#include "replay/host.h"
#include "replay/plan/spans.h"

/* Where a guard finds its value. Most start from the object in register `from`. */
typedef enum {
    WS_FETCH_ROOT,            /* the function or an argument, by `place` */
    WS_FETCH_HELD,            /* `key` itself */
    WS_FETCH_WEAK,            /* what the weak reference `key` refers to */
    WS_FETCH_PROBE,           /* the result of `key`, a function and its arguments in one tuple */
    WS_FETCH_SIZE,            /* `key`, a size that Python read, or what sizes.h predicts in its place */
    WS_FETCH_AGAIN,           /* the register itself */
    WS_FETCH_FIELD,           /* the pointer `place` bytes into it */
    WS_FETCH_GETTER,          /* what the C descriptor `key` gives for it */
    WS_FETCH_DICT,            /* its __dict__ */
    WS_FETCH_CLASS_ATTRIBUTE, /* `key`, in a class */
    WS_FETCH_INDEX,           /* item `place` of a list or tuple */
    WS_FETCH_ORDER,           /* a tuple of the members of a set, or the keys of an OrderedDict */
    WS_FETCH_ARITHMETIC,      /* the function `key` of it, and of register `place` unless that is WS_NONE */
    WS_FETCH_CACHED, /* what this lru_cache has for `key`: argument registers, then keywords or None */
    /* The rest read a dict. */
    WS_FETCH_ITEM,        /* the string `key`, in a dict */
    WS_FETCH_ENTRY,       /* the value of a dict's entry `place`, whose key must be the string `key` */
    WS_FETCH_ENTRY_KEY,   /* or its key. Entries are best fetched in order */
    WS_FETCH_ENTRY_VALUE, /* the value that goes with that key */
} ws_fetch;

enum { WS_MOST_CACHED_ARGUMENTS = 16 };

/* What must hold of the value. The last six are no guard's check, but what else a replay depends on. */
/* clang-format off */
#define WS_CHECKS(X) \
    X(PRESENT) X(ABSENT) /* these and EQUAL ask nothing of the value's own state */ \
    X(EQUAL)       /* to `expected`, and of the same type */ \
    X(SAME)        /* object as register `number` */ \
    X(SAME_NUMBER) /* as register `number` */ \
    X(TYPE)        /* its class has the version `number`, which changes with any attribute of it or its bases */ \
    X(CLASS)       /* it is a class, with the version `number` */ \
    X(TENSOR)      /* it is like tensor `number` */ \
    X(UNHOOKED)    /* a leaf with no hooks on its node, nor on itself unless `number` is set */ \
    X(LENGTH) X(AMBIENT) X(DISTINCT) X(OVERLAP) X(ASSUMED) X(IN_DOMAIN)

typedef enum {
#define WS_CHECK_NAME(name) WS_IS_##name,
    WS_CHECKS(WS_CHECK_NAME)
#undef WS_CHECK_NAME
} ws_check;
/* clang-format on */

typedef struct {
    uint8_t fetch, check;
    bool kept;    /* something reads its register */
    bool is_size; /* it compares an integer that only PyTorch was given, and that may therefore vary */
    int from;
    int span;   /* objects that were distinct must still be: its number among them, or WS_NONE */
    int length; /* of a container, or WS_NONE for any */
    unsigned number;
    Py_ssize_t place;
    PyObject *key, *expected; /* the plan's `held` owns them */
    /* The dict's version and value when it last passed. The same version means the same value. */
    uint64_t version;
    PyObject *value;
} ws_guard;

typedef struct {
    ws_tensor_desc layout; /* its `data` is where it last lay */
    const PyObject *last;
    unsigned version; /* of its class */
    bool requires_grad, is_leaf;
    bool varies;              /* its sizes and strides are checked by sizes.h */
    bool is_used, is_written; /* by the program */
    bool is_argument; /* of a call of PyTorch's. Otherwise only an optimizer or backward has looked at it */
} ws_tensor_guard;

/* An address: this many bytes from the first element of the tensor in a register. */
typedef struct {
    int tensor;
    int64_t offset;
} ws_address;

/* Where a slot of the graph is. Only a region has the rest. */
typedef struct {
    ws_address address; /* with WS_NONE for a tensor if nothing needs the slot */
    ws_id node;
    ws_tensor_desc layout;
    bool is_fresh;      /* the plan makes the tensor, and the graph all its values */
    bool is_rearranged; /* the graph read a copy of it, with other strides */
} ws_binding;

/* Python read this node's value, which the guards do not settle. */
enum { WS_LARGEST_ASSUMPTION = 256 };
typedef struct {
    ws_id node;
    int64_t elements[WS_LARGEST_ASSUMPTION / sizeof(int64_t)];
} ws_assumption;

typedef struct {
    ws_address address;
    int leader; /* the register whose tensor must start at `address`; or WS_NONE, if span `span` does */
    int span;
} ws_overlap;

typedef struct {
    PyObject *function; /* NULL packs a tuple */
    int target, first, count;
    bool locates; /* the program uses the tensor that it makes */
} ws_effect;

/* A replay can be given up until the second stage starts, and undone after the first if the program fails. */
typedef enum { WS_PREPARE, WS_RECYCLE, WS_FINISH, WS_UNDO, WS_STAGE_COUNT } ws_stage;

typedef struct {
    int slot, source;
    double largest; /* that eager is known to accept */
} ws_scalar_source;

typedef struct {
    PyObject ob_base;
    PyObject *held;   /* a list */
    PyObject *places; /* a list with the user's (code, line) for each guard */
    WS_ARRAY(ws_guard) guards;
    WS_ARRAY(ws_tensor_guard) tensors;
    WS_ARRAY(ws_overlap) overlaps;
    ws_spans objects, tensor_objects, memory;

    ws_template *body;               /* the graph, with its fallibles */
    ws_executable *executable;       /* of a whole step, once it has been compiled */
    int64_t symbols[WS_MAX_SYMBOLS]; /* for that */
    WS_ARRAY(ws_binding) slots;
    WS_ARRAY(ws_assumption) assumptions;
    WS_ARRAY(double) scalars;
    WS_ARRAY(ws_scalar_source) variables;
    bool has_fixed_scalars; /* since its effects have copies of them */
    WS_ARRAY(ws_id) checks;
    WS_ARRAY(ws_fallible_node) delegates; /* `held` owns their objects */
    PyObject *delegated;                  /* for the step's figures; or NULL */

    struct ws_plan_sizes *sizes; /* see sizes.h; or NULL */

    /* Of a region. */
    bool is_region;
    int operators, backwards, endings;
    PyObject *notes;       /* a listener's, or NULL */
    PyObject *final_break; /* if it ends by reading values; or NULL */

    WS_ARRAY(ws_effect) effects[WS_STAGE_COUNT];
    WS_ARRAY(int) operands;
    int result;
    bool runs_python; /* of ours, which Ctrl-C must not stop half way */

    /* The state of the one replay that may be under way. A constant's register is filled once, and borrowed.
     */
    bool busy;
    PyObject **registers, **arguments;
    char **pointers; /* by register */
    void **buffers;  /* by slot */
    WS_ARRAY(int) kept;
    int failed_guard; /* the latest, or WS_NONE if it was distinctness or overlap */
    bool has_served;
    int waits; /* calls that it would have served, had it been compiled */
} ws_plan;

extern PyTypeObject ws_plan_type;

ws_plan *ws_plan_new(void);
/* Adds the effects that python/wholestep/replay/script.py wrote, and makes the plan ready to run. */
int ws_plan_complete(ws_plan *plan, PyObject *script);

/* Fills the guards' registers, until one fails. 1 if all hold, 0 if not, or -1. */
int ws_check_guards(ws_plan *plan, PyObject *const *roots);
/* What comes of a plan whose guards hold. After the first two nothing has changed. -1 is failure. */
enum { WS_NEEDS_PYTHON, WS_NEEDS_ANOTHER_PLAN, WS_REPLAYED };
/* The program's time goes to `seconds`, unless that is NULL. */
int ws_run_plan(ws_plan *plan, PyObject **result, double *seconds);
/* For a region. The caller has hidden our modes. */
int ws_paste_plan(ws_plan *plan, ws_session *session, PyObject **result);

/* Gives the slots their layouts, from the graph. */
void ws_describe_slots(ws_plan *plan);

/* The parts of those two. The first is false if a number is out of range. The second needs `buffers`. */
bool ws_bind_scalars(ws_plan *plan);
int ws_assumption_holds(const ws_plan *plan, const ws_assumption *assumption);
int ws_apply_effects(ws_plan *plan, ws_stage stage);
void ws_clear_registers(ws_plan *plan);

/* What guards and the watcher both ask. */
bool ws_same_value(PyObject *a, PyObject *b);
Py_ssize_t ws_length_of(PyObject *container);
PyObject *ws_order_of(PyObject *container);
PyObject *ws_probe(PyObject *probe);
int ws_is_unhooked(PyObject *leaf, bool only_its_node);

/* recycle(leaf, old_gradient, shape, strides, dtype): memory for the leaf's next gradient. */
PyObject *ws_recycle(PyObject *module, PyObject *const *args, Py_ssize_t count);
/* skip_check(name): only in a build for tests, which show that each kind of check is needed. None restores
 * them. */
PyObject *ws_skip_check(PyObject *module, PyObject *name);
