/* The state of a watch, which follows one call instruction by instruction and makes a plan of it.
 *
 * An object is old if it existed before the call, and new otherwise. The watch keeps this invariant: an old
 * object that can change reaches the step only through a place that has a guard. So whatever it does not know
 * is new, and depends on guarded values alone. Before each instruction, it guards all that the instruction
 * could read of its operands, or refuses. It needs no model of writes: at the end it looks at each place
 * again.
 *
 * Refusal is sticky. After it these functions do nothing, and none of them leaves an exception set. */
#pragma once

#include "replay/cpython/cpython.h"
#include "replay/plan/plan.h"

/* What C code can see in an object. python/wholestep/replay/allowed.py gives each C class a kind, by name. */
/* clang-format off */
#define WS_KINDS(X) \
    X(FOREIGN)   /* anything, so it may only be passed along */ \
    X(VALUE)     /* it cannot change, and its guard compares it */ \
    X(MEMBER)    /* a value with attributes, such as an IntEnum's */ \
    X(NUMBER)    /* a float or an integer with an address of its own: a variable, unless its value is read */ \
    X(COMPUTED)  /* a number that the program gives */ \
    X(ADDRESS)   /* the id of a new object, which may only be a key */ \
    X(PLAIN)     /* nothing: all that it does is Python */ \
    X(TUPLE) X(LIST) X(DICT) X(SET) X(NAMESPACE) X(SLICE) X(TENSOR) \
    X(FUNCTION) X(METHOD) X(BUILTIN) X(PARTIAL) X(STEP) X(CLASS) \
    X(REFERENCE) /* a weak one: it hashes and compares as its referent does */ \
    X(PROXY)     /* what its referent shows */ \
    X(CONTEXT)   /* a custom Function's: what it was given, if it is new */ \
    X(ITERATOR)  /* what it refers to. It must be new */ \
    X(TRANSIENT) /* nothing, if it is new: a generator, an exception, a super */

/* What an instruction or a C function does with its operands. */
#define WS_ACTIONS(X) \
    X(USE)             /* no more than its uses say */ \
    X(UNBIND) X(CALL) X(CALL_UNPACKED) X(CONSTRUCT) X(MAKE_FUNCTION) X(IMPORT) X(RESUME) X(OPERATE) \
    X(GET) X(GET_PLAINLY) X(GET_SUPER) X(SET_ATTRIBUTE) X(SET_PLAINLY) X(VARS) \
    X(GET_GLOBAL) X(SET_GLOBAL) X(GET_CELL) X(SET_CELL) X(GET_ITEM) X(SET_ITEM) X(CONTAINS) \
    X(MEASURE)         /* only awaited: len of a tensor */ \
    X(CHOOSE)          /* min or max */ \
    X(IDENTIFY)        /* the operator `is` */ \
    X(READ_CACHE) X(USE_VARIABLE) /* of functools.lru_cache; of contextvars */ \
    X(TAKE_ID) X(REDUCE) /* id; object.__reduce_ex__, as for a copy */ \
    X(GET_STATE) X(SET_STATE) /* of a generator */ \
    X(ADD_SAVING_HOOKS) \
    X(ADD_HOOK)        /* to an autograd node */ \
    X(TORCH)           /* it must come to our function mode, which sees to its arguments */ \
    X(OPTIMIZE)        /* a function of src/capture/record/optimizer.c */ \
    X(REFUSE)

#define WS_KIND_NAME(name) WS_KIND_##name,
#define WS_ACTION_NAME(name) WS_DO_##name,
typedef enum { WS_KINDS(WS_KIND_NAME) } ws_kind;
typedef enum { WS_ACTIONS(WS_ACTION_NAME) } ws_action;
/* clang-format on */

/* How much of an operand is read. A rule spells these, one for each operand; the last serves for the rest. */
typedef enum {
    WS_PASSED = '-',   /* only its class */
    WS_SIZED = 'n',    /* its length or truth */
    WS_OPENED = 'o',   /* its items */
    WS_PAIRED = 'p',   /* as by dict(): a dict's items, or all of anything else */
    WS_SHAPED = 's',   /* as by torch.Size(): its items, and all of those that are not integers */
    WS_WHOLE = 'w',    /* its items, their items and the values of floats */
    WS_KEY = 'k',      /* the same, as a key of a new dict or set */
    WS_CALLED = 'c',   /* the same, and it may be called */
    WS_TEXT = 't',     /* the same, and it must hold only values, which print alike in every call */
    WS_ARGUMENT = 'g', /* the same, by PyTorch: only values and tensors, and floats may be data */
    WS_TRACKED = 'r',  /* whether it requires grad, if it is a tensor */
    WS_UPDATED = 'u',  /* a dict, which may get new values and keys; or a set, which must end as it began */
    WS_APPENDED = 'a', /* a list, which is not read */
    WS_MUTATED = 'm',  /* it must be new */
    WS_FORBIDDEN = '!',
} ws_use;

/* An old object, or a number or tuple whose origin matters. */
typedef struct {
    PyObject *object;
    ws_kind kind;
    int guard;            /* WS_NONE for a constant of the code, or a computed float */
    Py_ssize_t length;    /* when it became known */
    PyObject *places;     /* a dict from keys to numbers in the watch's `places`; or NULL */
    PyObject *attributes; /* its __dict__, once that has a guard */
    PyObject *members;    /* a copy of a set, from before the step changed it */
    int loose_uses;       /* of a float: as an argument of PyTorch's that did not become a scalar */
    bool is_open, hides_floats, is_written, is_pinned, is_rooted, is_entered, is_unhooked;
    bool is_given; /* of an integer: it has a guard that `is_size` */
} ws_known;

/* An item, attribute or cell of an old object, with what it held before the call. */
typedef struct {
    ws_known *owner;
    PyObject *key, *value; /* `value` may be NULL */
    int guard;
    bool is_hidden; /* a float that only the optimizer has read, and that is therefore not known yet */
} ws_place;

typedef struct {
    ws_frame frame;
    PyObject *rows; /* borrowed: see python/wholestep/replay/bytecode.py */
    bool is_library;
    int line;
    /* Of the latest instruction. */
    PyObject *row;
    int offset;
    bool passes;         /* what a Python callee returns goes straight to the stack */
    bool hides_operands; /* it unpacks an iterator into a call */
    bool trusts;         /* its Python callees are ours */
    bool converts;       /* it is float() of a tensor */
    bool awaits_torch;   /* our function mode has yet to hear of it */
    PyObject *keywords;  /* the names of the call's last arguments, or NULL; None if they cannot be told */
    ws_action awaited;   /* what to do with its result; or WS_DO_USE */
    ws_guard arithmetic;
    PyObject
        *computation; /* for arithmetic on a computed float, the function and its operands; or a generator */
} ws_watched_frame;

typedef struct ws_watch {
    ws_listener listener; /* first, so that an event can find the watch */
    PyObject *function;   /* that is called; borrowed */
    PyObject *counters;   /* see integers.c; borrowed */
    ws_plan *plan;
    PyObject *recording;   /* python/wholestep/replay/recording.py follows tensors */
    PyObject *kept, *held; /* lists */
    WS_ARRAY(ws_known *) known;
    WS_ARRAY(ws_place *) places;
    ws_map index, kinds, new_functions, codes;
    PyObject *probes; /* a dict, to their first results */

    WS_ARRAY(ws_watched_frame) frames;
    int trusted_depth;     /* of frames that are not followed */
    int torch_depth;       /* of calls that the function mode is handling */
    bool is_paused;        /* the outermost of those has paused the tracing */
    bool answers_python;   /* it gives its result to the instruction, not to C code */
    bool has_read_counter; /* and that result has its guards */
    int peeked, assumed;   /* how many of that call's tensors were pending, and have their values guarded */
    int general_depth;     /* the session's, where Python is followed */
    bool has_flushed;
    ws_arguments arguments;     /* these three are for sizes.c */
    WS_ARRAY(ws_known *) loose; /* the integers of the call in hand */
    PyObject *latest_size;      /* borrowed */
    int64_t effort;
    bool is_tracing, collected_garbage, is_refused;
    PyObject *refusal;      /* a Break; or NULL, if a later call may do better */
    ws_exception signalled; /* raised in our own Python, and kept for the end of the call */
} ws_watch;

/* The watch of this thread's call, until it ends or is refused. */
extern _Thread_local ws_watch *ws_watching;

/* watch.c */
void ws_refuse(ws_watch *watch, const char *format, ...);
/* Gives this watch up, without blaming the step. */
void ws_abandon(ws_watch *watch);
/* Whether `result`, which is stolen, is NULL. Its exception then becomes the refusal. */
bool ws_failed(ws_watch *watch, PyObject *result);

static inline bool ws_out_of_memory(ws_watch *watch, bool succeeded)
{
    if (succeeded) return false;
    PyErr_Clear();
    ws_abandon(watch);
    return true;
}

/* Each steals `object` and returns it, or NULL. The first keeps it until the watch ends. The second only
 * until the step goes on, since holding a new tensor would make the graph store it. */
PyObject *ws_keep(ws_watch *watch, PyObject *object);
PyObject *ws_hold(ws_watch *watch, PyObject *object);
void ws_let_go(ws_watch *watch);
ws_watched_frame *ws_top_frame(ws_watch *watch);
/* Where the top frame has the result of its latest instruction, or else operand `number` of the coming one.
 */
ws_local *ws_result_address(ws_watch *watch);
ws_local *ws_operand_address(ws_watch *watch, int number);
/* The user's innermost (code, line), or None. */
PyObject *ws_user_place(const ws_watch *watch);
/* Calls a method of the recording, with our modes hidden. Steals the tuple `args`. The watch holds the
 * result. */
PyObject *ws_call_recording(ws_watch *watch, const char *method, PyObject *args);

/* sources.c: which objects are old, and the guards on the places that they came from. */
ws_known *ws_find_known(const ws_watch *watch, PyObject *object);
ws_known *ws_add_known(ws_watch *watch, PyObject *object, ws_kind kind, int guard);
/* NULL unless it is old. A class or function that no guard has led to is guarded by identity. */
ws_known *ws_old(ws_watch *watch, PyObject *object);
ws_kind ws_kind_of(ws_watch *watch, PyObject *object);
/* Whether a guard may hold this object, and compare it with whatever takes its place. */
bool ws_is_value(ws_watch *watch, PyObject *object);
/* The nearest base that is written in C. */
PyTypeObject *ws_base_in_c(PyTypeObject *type);
ws_guard ws_guard_from(int from, ws_fetch fetch, PyObject *key, Py_ssize_t place);
int ws_add_guard(ws_watch *watch, ws_guard guard, ws_check check, PyObject *expected);
/* Adds the guard that `value`, which may be NULL, needs. Returns its register. */
int ws_admit(ws_watch *watch, ws_guard guard, PyObject *value);
void ws_root(ws_watch *watch, PyObject *object);
void ws_note_constant(ws_watch *watch, PyObject *constant);
void ws_pin(ws_watch *watch, ws_known *number);
void ws_guard_probes(ws_watch *watch, PyObject *probes);
ws_place *ws_find_place(const ws_watch *watch, const ws_known *owner, PyObject *key);

/* Each guards a place, if its owner is old, and returns what it holds now: borrowed, or NULL. */
PyObject *ws_read_item(ws_watch *watch, PyObject *dict, PyObject *name);
void ws_read_index(ws_watch *watch, PyObject *sequence, Py_ssize_t index);
PyObject *ws_read_field(ws_watch *watch, PyObject *object, Py_ssize_t offset);
PyObject *ws_read_member(ws_watch *watch, PyObject *object, const char *name); /* of allowed.MEMBERS */
PyObject *ws_read_descriptor(ws_watch *watch, PyObject *object, PyObject *descriptor);
PyObject *ws_read_attributes(ws_watch *watch, PyObject *object); /* NULL if it is new or has none */
void ws_guard_length(ws_watch *watch, ws_known *container);
void ws_guard_items(ws_watch *watch, PyObject *container, bool hides_floats);
void ws_allow_writes(ws_watch *watch, PyObject *object);

/* integers.c */
bool ws_is_shared_integer(PyObject *integer);
/* Replaces the shared integer at this address, unless it is negative. */
void ws_set_apart(ws_watch *watch, PyObject **address);
void ws_set_local_apart(ws_watch *watch, ws_local *local);
/* The same for a place that may hold a counter, given the guard that leads to it. Returns what it then holds.
 */
PyObject *ws_set_counter_apart(ws_watch *watch, PyObject *owner, const ws_guard *guard, PyObject *value);
bool ws_may_hold_counter(const ws_watch *watch, const ws_guard *guard, PyObject *value);
void ws_compare_identities(ws_watch *watch, PyObject *first, PyObject *second);
/* Adds to `counters` if this guard, whose value has changed, compares it with a shared integer. */
int ws_note_counter(PyObject *counters, const ws_guard *guard);

/* sizes.c. The first three are for before, during and after a call of PyTorch's. */
void ws_note_sizes_of_call(ws_watch *watch, const ws_call *call);
void ws_note_loose_use(ws_watch *watch, ws_known *number);
void ws_note_sizes_of_result(ws_watch *watch, const ws_call *call, PyObject **result);
void ws_take_length(ws_watch *watch);

/* libraries.c: C objects that libraries use inside their models. */
PyObject *ws_look_through(ws_watch *watch, PyObject *object); /* the referent, if it is a proxy */
void ws_read_cache(ws_watch *watch, PyObject *const *operands, Py_ssize_t count);
void ws_take_id(ws_watch *watch, PyObject *object);
void ws_reduce_object(ws_watch *watch, PyObject *object);
void ws_use_variable(ws_watch *watch, PyObject *variable);

/* engine.c: Python that runs during backward. */
void ws_guard_leaf(ws_watch *watch, PyObject *leaf);
/* follow_callbacks(function, *args, **kwargs): calls it, and follows the Python that it calls. */
PyObject *ws_follow_callbacks(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords);

/* uses.c */
void ws_use_operand(ws_watch *watch, PyObject *operand, ws_use use);

/* attributes.c */
void ws_get_attribute(ws_watch *watch, PyObject *object, PyObject *name, bool plainly);
void ws_get_super_attribute(ws_watch *watch, PyObject *after, PyObject *object, PyObject *name);
void ws_set_attribute(ws_watch *watch, PyObject *object, PyObject *name, bool plainly);
/* Borrowed, or NULL. */
PyObject *ws_class_attribute(ws_watch *watch, PyTypeObject *type, PyObject *name);

/* actions.c. A rule is (action, uses, extra). */
void ws_perform(ws_watch *watch, PyObject *rule, PyObject *const *operands, Py_ssize_t count);
void ws_watch_callee(ws_watch *watch, PyObject *callable, PyObject *const *args, Py_ssize_t count);
void ws_watch_unpacked_call(ws_watch *watch, PyObject *const *operands, Py_ssize_t count);
void ws_watch_callback(ws_watch *watch, PyObject *callable);
void ws_watch_hook(ws_watch *watch, PyObject *hook);
void ws_take_result(ws_watch *watch, ws_watched_frame *frame);

/* writes.c: a list of (owner, key, new value, old value or None), with None for the key of an appended item.
 */
PyObject *ws_find_writes(ws_watch *watch);

/* listener.c and counters.c: what capture tells the watch. */
extern const ws_listener_events ws_watch_events;
void ws_watch_optimizer(ws_watch *watch, PyObject *optimizer, bool updates);
void ws_watch_element(ws_listener *self, const void *address, ws_dtype dtype, int *tag);
void ws_watch_number(ws_listener *self, PyObject *number, int slot, int *tag);
void ws_watch_arithmetic(ws_listener *self, PyObject *function, int first, int second, int *tag);
void ws_watch_counter(ws_listener *self, PyObject *number, int tag);
/* For a call that converts an old tensor, which is not pending, to this number. False for any other. */
bool ws_watch_conversion(ws_watch *watch, const ws_call *call, PyObject *number);

/* Our modes are absent or hidden for the first and the last of these. */
ws_watch *ws_watch_begin(ws_session *session, PyObject *function, PyObject *counters, bool is_region,
                         bool follows_sizes);
/* Calls the step's function. */
PyObject *ws_watch_function(ws_watch *watch, PyObject *args, PyObject *kwargs);
/* Runs a region's call. Its graph must then be flushed. */
PyObject *ws_watch_region(ws_watch *watch, const ws_python_call *call);
/* Frees the watch. NULL, with no exception, if it made no plan; `refusal` is then set if the code is to
 * blame. */
ws_plan *ws_watch_end(ws_watch *watch, PyObject *result, PyObject **refusal);
