/* Guards what an instruction or a call is about to read, by its rule. */
#include "replay/watch/watch.h"

/* NOLINTBEGIN(misc-no-recursion) */

enum { MOST_WRAPPERS = 16 };

static ws_action action_of(PyObject *rule)
{
    return (ws_action)PyLong_AsLong(PyTuple_GET_ITEM(rule, 0));
}

static const char *uses_of(PyObject *rule)
{
    return PyBytes_AS_STRING(PyTuple_GET_ITEM(rule, 1));
}

static void use_all(ws_watch *watch, const char *uses, PyObject *const *operands, Py_ssize_t count)
{
    for (Py_ssize_t i = 0; i < count; i++) {
        ws_use_operand(watch, operands[i], (ws_use)*uses);
        uses += uses[1] != '\0';
    }
}

/* Calls */

/* The rule of a C function, or of the construction of a class. Borrowed, or NULL. */
static PyObject *rule_of(ws_watch *watch, PyObject *callable)
{
    PyTypeObject *base = PyType_Check(callable) ? ws_base_in_c((PyTypeObject *)callable) : NULL;
    return watch->is_refused
               ? NULL
               : ws_hold(watch, PyObject_CallFunctionObjArgs(ws_py_replay.rule_of, callable, base, NULL));
}

static void follow(ws_watch *watch, PyObject *callable, PyObject *args, int depth);

/* `args` is a list, which no one else needs. */
static void follow_bound(ws_watch *watch, PyObject *callable, PyObject *self, PyObject *args, int depth)
{
    if (callable && self && !ws_out_of_memory(watch, !PyList_Insert(args, 0, self)))
        follow(watch, callable, args, depth + 1);
}

static void follow_partial(ws_watch *watch, PyObject *partial, PyObject *args, int depth)
{
    PyObject *first = ws_read_member(watch, partial, "args"),
             *keywords = ws_read_member(watch, partial, "keywords");
    ws_use_operand(watch, first, WS_OPENED);
    ws_use_operand(watch, keywords, WS_OPENED);
    for (Py_ssize_t i = 0; first && i < PyTuple_GET_SIZE(first); i++)
        if (PyTuple_GET_ITEM(first, i) == ws_py_replay.placeholder)
            ws_refuse(watch, "a partial with a placeholder is not followed");
    if (PyDict_GET_SIZE(keywords)) ws_top_frame(watch)->keywords = Py_None;
    PyObject *last = ws_hold(watch, PyDict_Values(keywords));
    if (last && !ws_out_of_memory(watch, !PyList_SetSlice(args, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, last) &&
                                             !PyList_SetSlice(args, 0, 0, first)))
        follow(watch, ws_read_member(watch, partial, "func"), args, depth + 1);
}

static void follow_c_function(ws_watch *watch, PyObject *function, PyObject *args)
{
    PyObject *rule = rule_of(watch, function);
    if (rule && ws_kind_of(watch, function) == WS_KIND_BUILTIN) {
        PyObject *self = ws_hold(watch, PyObject_GetAttrString(function, "__self__"));
        PyObject *name = ws_hold(watch, PyObject_GetAttrString(function, "__name__"));
        /* A plain function has a module in that place, or something of pybind11's. */
        bool is_bound = self && name && (PyType_Check(self) || _PyType_Lookup(Py_TYPE(self), name));
        if (is_bound && ws_out_of_memory(watch, !PyList_Insert(args, 0, self))) return;
    }
    if (!rule ||
        (action_of(rule) == WS_DO_READ_CACHE && ws_out_of_memory(watch, !PyList_Insert(args, 0, function))))
        return;
    ws_top_frame(watch)->passes = PyType_Check(function) && action_of(rule) != WS_DO_OPERATE &&
                                  !strcmp(uses_of(rule), "-"); /* from its __new__ */
    ws_top_frame(watch)->converts = function == (PyObject *)&PyFloat_Type && PyList_GET_SIZE(args) == 1 &&
                                    ws_is_tensor(PyList_GET_ITEM(args, 0));
    if (function == ws_py_builtins.len && watch->plan->sizes && PyList_GET_SIZE(args) == 1 &&
        ws_kind_of(watch, PyList_GET_ITEM(args, 0)) == WS_KIND_TENSOR) {
        ws_top_frame(watch)->passes = true;
        ws_top_frame(watch)->awaited = WS_DO_MEASURE;
        watch->latest_size = NULL;
    }
    ws_perform(watch, rule, PySequence_Fast_ITEMS(args), PyList_GET_SIZE(args));
}

/* From 3.15 it takes the iterator of its argument itself, before any of its instructions is reported. */
static bool is_generator_expression(PyObject *function)
{
    return !PyUnicode_CompareWithASCIIString(((PyCodeObject *)PyFunction_GET_CODE(function))->co_name,
                                             "<genexpr>");
}

static void follow(ws_watch *watch, PyObject *callable, PyObject *args, int depth)
{
    if (depth == MOST_WRAPPERS) ws_refuse(watch, "a callable is wrapped too many times");
    if (!callable || watch->is_refused) return;
    (void)ws_old(watch, callable = ws_look_through(watch, callable));
    ws_kind kind = ws_kind_of(watch, callable);
    PyObject *method = ws_class_attribute(watch, Py_TYPE(callable), ws_names.__call__);
    if (kind == WS_KIND_FUNCTION && is_generator_expression(callable)) {
        use_all(watch, "o", PySequence_Fast_ITEMS(args), PyList_GET_SIZE(args));
    } else if (kind == WS_KIND_FUNCTION) {
        ws_top_frame(watch)->passes = true;
    } else if (method && !Py_IS_TYPE(method, &PyWrapperDescr_Type)) {
        if (PyFunction_Check(method) || ws_kind_of(watch, method) == WS_KIND_STEP)
            follow_bound(watch, method, callable, args, depth);
        else
            ws_refuse(watch, "the __call__ of a %s is not followed", Py_TYPE(callable)->tp_name);
    } else if (kind == WS_KIND_METHOD) {
        PyObject *function = ws_read_member(watch, callable, "__func__");
        follow_bound(watch, function, ws_read_member(watch, callable, "__self__"), args, depth);
    } else if (kind == WS_KIND_PARTIAL) {
        follow_partial(watch, callable, args, depth);
    } else if (PyWeakref_CheckRef(callable)) {
        ws_read_field(watch, callable, offsetof(PyWeakReference, wr_object));
    } else if (kind == WS_KIND_STEP) {
        follow(watch, ws_read_member(watch, callable, "_function"), args, depth + 1);
    } else {
        follow_c_function(watch, callable, args);
    }
}

static PyObject *list_of(PyObject *const *items, Py_ssize_t count)
{
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++)
        PyList_SET_ITEM(list, i, Py_NewRef(items[i]));
    return list;
}

void ws_watch_callee(ws_watch *watch, PyObject *callable, PyObject *const *args, Py_ssize_t count)
{
    PyObject *list = list_of(args, count);
    if (!ws_out_of_memory(watch, list)) follow(watch, callable, list, 0);
    Py_XDECREF(list);
}

/* C code may call it with any part of its other operands, all of which have guards. */
void ws_watch_callback(ws_watch *watch, PyObject *callable)
{
    for (int depth = 0; depth < MOST_WRAPPERS && ws_kind_of(watch, callable) == WS_KIND_PARTIAL; depth++) {
        ws_use_operand(watch, callable, WS_WHOLE);
        if (!(callable = ws_read_member(watch, callable, "func"))) return;
    }
    if (PyMethod_Check(callable)) {
        ws_use_operand(watch, callable, WS_WHOLE);
        callable = PyMethod_GET_FUNCTION(callable);
    }
    PyObject *method = _PyType_Lookup(Py_TYPE(callable), ws_names.__call__);
    if (PyFunction_Check(callable) || (method && PyFunction_Check(method))) return;
    PyObject *rule = rule_of(watch, callable);
    if (!rule) return;
    bool only_reads = action_of(rule) == WS_DO_USE && !uses_of(rule)[strspn(uses_of(rule), "-nopw")] &&
                      PyTuple_GET_ITEM(rule, 2) == Py_None;
    const bool computes = action_of(rule) == WS_DO_OPERATE || action_of(rule) == WS_DO_CHOOSE;
    if (!only_reads && action_of(rule) != WS_DO_TORCH && !computes)
        ws_refuse(watch, "%R is called by a C function", callable);
    if (ws_kind_of(watch, callable) == WS_KIND_BUILTIN)
        ws_use_operand(watch, ws_hold(watch, PyObject_GetAttrString(callable, "__self__")), WS_WHOLE);
}

/* The engine calls it with new tensors. */
void ws_watch_hook(ws_watch *watch, PyObject *hook)
{
    ws_watched_frame before = *ws_top_frame(watch);
    ws_top_frame(watch)->keywords = Py_None;
    ws_watch_callee(watch, hook, (PyObject *[]){Py_None}, 1);
    *ws_top_frame(watch) = before;
}

/* function(*args, **keywords). The items of any other iterable are not seen, so only Python may get them. */
void ws_watch_unpacked_call(ws_watch *watch, PyObject *const *operands, Py_ssize_t count)
{
    PyObject *callable = operands[0], *args = operands[1], *keywords = count > 2 ? operands[2] : NULL;
    use_all(watch, "-o", operands, count);
    bool is_listed = PyTuple_CheckExact(args) || PyList_CheckExact(args);
    if (keywords && !PyDict_CheckExact(keywords))
        ws_refuse(watch, "keywords come from a %s", Py_TYPE(keywords)->tp_name);
    PyObject *all = is_listed ? PySequence_List(args) : Py_BuildValue("[OOO]", args, args, args);
    PyObject *last = keywords && !watch->is_refused ? PyDict_Values(keywords) : PyList_New(0);
    if (!is_listed) ws_use_operand(watch, args, WS_WHOLE);
    ws_top_frame(watch)->hides_operands = !is_listed;
    if (keywords && !watch->is_refused && PyDict_GET_SIZE(keywords))
        ws_top_frame(watch)->keywords = ws_keep(watch, PySequence_Tuple(keywords));
    if (!ws_out_of_memory(watch, all && last && !PyList_SetSlice(all, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, last)))
        follow(watch, callable, all, 0);
    ws_top_frame(watch)->passes &= is_listed;
    Py_XDECREF(all);
    Py_XDECREF(last);
}

/* Items */

static void get_item(ws_watch *watch, PyObject *container, PyObject *key)
{
    ws_kind kind = ws_kind_of(watch, container);
    if (kind == WS_KIND_PROXY) ws_refuse(watch, "the items of a proxy are not followed");
    if (kind == WS_KIND_TENSOR) { /* an integer goes to our function mode */
        ws_use_operand(watch, key, PyLong_CheckExact(key) ? WS_PASSED : WS_OPENED);
        return;
    }
    ws_use_operand(watch, key,
                   kind == WS_KIND_PLAIN                               ? WS_PASSED
                   : kind == WS_KIND_DICT && !ws_old(watch, container) ? WS_KEY
                                                                       : WS_WHOLE);
    if (kind == WS_KIND_DICT && PyUnicode_CheckExact(key)) {
        ws_read_item(watch, container, key);
    } else if ((kind == WS_KIND_LIST || kind == WS_KIND_TUPLE) && PyLong_CheckExact(key)) {
        ws_read_index(watch, container, PyNumber_AsSsize_t(key, NULL));
    } else {
        ws_use_operand(watch, container, WS_OPENED);
    }
}

/* A defaultdict may fill in a key that is read. */
static void allow_missing(ws_watch *watch, PyObject *container)
{
    PyObject *factory = PyDict_Check(container) ? ws_read_member(watch, container, "default_factory") : NULL;
    if (!factory) return;
    ws_use_operand(watch, factory, WS_CALLED);
    ws_allow_writes(watch, container);
}

static void set_item(ws_watch *watch, PyObject *container, PyObject *key, PyObject *value)
{
    ws_kind kind = ws_kind_of(watch, container);
    get_item(watch, container, key);
    if (kind == WS_KIND_TENSOR) {
        ws_use_operand(watch, value, WS_OPENED);
    } else if (kind == WS_KIND_LIST && !PyLong_CheckExact(key)) {
        ws_use_operand(watch, container, WS_MUTATED);
        ws_use_operand(watch, value, WS_OPENED);
    } else {
        ws_allow_writes(watch, container);
    }
}

static void contains(ws_watch *watch, PyObject *container, PyObject *key)
{
    if (PyDict_Check(container) || PyWeakref_CheckProxy(container))
        get_item(watch, container, key);
    else
        use_all(watch, PySet_CheckExact(container) && !ws_old(watch, container) ? "-k" : "w",
                (PyObject *[]){container, key}, 2);
}

static PyObject *get_global(ws_watch *watch, PyObject *name)
{
    PyObject *function = ws_top_frame(watch)->frame.function;
    PyObject *globals = ws_read_field(watch, function, offsetof(PyFunctionObject, func_globals));
    if (!PyDict_CheckExact(globals) || !ws_old(watch, globals))
        ws_refuse(watch, "the function's globals are unusual");
    if (!ws_read_item(watch, globals, name) && !watch->is_refused) {
        PyObject *builtins = ws_read_field(watch, function, offsetof(PyFunctionObject, func_builtins));
        if (PyDict_CheckExact(builtins) && ws_old(watch, builtins))
            ws_read_item(watch, builtins, name);
        else
            ws_refuse(watch, "the function's builtins are unusual");
    }
    return globals;
}

/* Arithmetic */

static int register_of(ws_watch *watch, PyObject *number)
{
    const ws_known *old = ws_old(watch, number);
    return old ? old->guard
               : ws_add_guard(watch, ws_guard_from(0, WS_FETCH_HELD, number, 0), WS_IS_PRESENT, NULL);
}

static void guard_against_raising(ws_watch *watch, PyObject *operand, bool is_divisor)
{
    const ws_known *old = is_divisor ? ws_old(watch, operand) : NULL;
    if (old)
        ws_admit(watch, ws_guard_from(old->guard, WS_FETCH_ARITHMETIC, ws_py_builtins.truth, WS_NONE),
                 Py_True);
    else
        ws_use_operand(watch, operand, WS_WHOLE);
}

/* Each replay repeats arithmetic on a number that may change. A comparison's result becomes a guard. */
static bool operate_on_numbers(ws_watch *watch, PyObject *how, PyObject *const *operands, Py_ssize_t count)
{
    PyObject *function = PyTuple_GET_ITEM(how, 0);
    bool compares = PyTuple_GET_ITEM(how, 1) == Py_True, varies = false, is_computed = false;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (function == Py_None || !(PyFloat_CheckExact(operands[i]) || PyLong_CheckExact(operands[i])))
            return false;
        const ws_known *known = ws_find_known(watch, operands[i]);
        if (known && known->kind == WS_KIND_ADDRESS) return false;
        is_computed |= known && known->kind == WS_KIND_COMPUTED;
        varies |= known && known->guard != WS_NONE && !known->is_pinned;
    }
    if (is_computed ? compares : !varies) return false;
    PyObject *outcome = PyObject_Vectorcall(function, operands, (size_t)count, NULL);
    ws_watched_frame *frame = ws_top_frame(watch);
    if (!outcome) {
        PyErr_Clear();
        return false;
    }
    if (is_computed) {
        /* It comes after the program has run, so it must not raise. */
        for (Py_ssize_t i = PyLong_AsSsize_t(PyTuple_GET_ITEM(how, 2)); i < count; i++)
            guard_against_raising(watch, operands[i], PyLong_AsLong(PyTuple_GET_ITEM(how, 2)) > 0);
        frame->computation = ws_keep(watch, Py_BuildValue("ON", function, list_of(operands, count)));
    } else {
        int first = register_of(watch, operands[0]);
        frame->arithmetic = ws_guard_from(first, WS_FETCH_ARITHMETIC, function,
                                          count == 2 ? register_of(watch, operands[1]) : WS_NONE);
    }
    if (compares)
        ws_admit(watch, frame->arithmetic, outcome);
    else
        frame->awaited = WS_DO_OPERATE;
    Py_DECREF(outcome);
    return true;
}

static bool tests_equality(PyObject *how)
{
    PyObject *function = PyTuple_GET_ITEM(how, 0), *operators = ws_py_builtins.number_operators;
    return function == PyDict_GetItemString(operators, "eq") ||
           function == PyDict_GetItemString(operators, "ne");
}

/* Whether two objects are the same is settled by guards, even if Python asks by their ids. */
static bool compares_ids(ws_watch *watch, PyObject *how, PyObject *const *operands, Py_ssize_t count)
{
    for (Py_ssize_t i = 0; i < count; i++)
        if (operands[i] != Py_None && ws_kind_of(watch, operands[i]) != WS_KIND_ADDRESS) return false;
    return tests_equality(how);
}

/* Two shapes are compared size by size, which pins none. */
static bool compare_shapes(ws_watch *watch, PyObject *how, PyObject *const *operands, Py_ssize_t count)
{
    for (Py_ssize_t i = 0; i < count; i++) {
        PyTypeObject *type = Py_TYPE(operands[i]);
        if (type != &PyTuple_Type && type != &PyList_Type && (PyObject *)type != ws_py_torch.Size)
            return false;
    }
    if (!watch->plan->sizes || count != 2 || !tests_equality(how)) return false;
    use_all(watch, "o", operands, count);
    for (Py_ssize_t i = 0; i < Py_SIZE(operands[0]) && i < Py_SIZE(operands[1]); i++) {
        PyObject *pair[] = {PySequence_Fast_GET_ITEM(operands[0], i),
                            PySequence_Fast_GET_ITEM(operands[1], i)};
        if (!PyLong_CheckExact(pair[0]) || !operate_on_numbers(watch, how, pair, 2))
            use_all(watch, "w", pair, 2);
    }
    return true;
}

/* `how` is an Operator of python/wholestep/replay/rules.py. */
static void operate(ws_watch *watch, PyObject *how, PyObject *const *operands, Py_ssize_t count)
{
    if (operate_on_numbers(watch, how, operands, count) || compares_ids(watch, how, operands, count) ||
        compare_shapes(watch, how, operands, count))
        return;
    PyObject *first = ws_look_through(watch, operands[0]), *last = operands[count - 1];
    bool is_sequence = PyList_Check(first) || PyTuple_Check(first),
         in_place = PyTuple_GET_ITEM(how, 3) == Py_True;
    if (PyUnicode_Check(first) || PyBytes_Check(first)) {
        use_all(watch, PyTuple_GET_ITEM(how, 1) == Py_True ? "w" : "t", operands, count);
    } else if (ws_is_tensor(first) || ws_is_tensor(last)) {
        for (Py_ssize_t i = 0; i < count; i++) /* a number goes to our function mode, or to Python */
            ws_use_operand(watch, operands[i], PyLong_CheckExact(operands[i]) ? WS_PASSED : WS_OPENED);
        if (in_place && is_sequence) ws_use_operand(watch, first, WS_MUTATED);
    } else if (in_place && (PyList_Check(first) || PyDict_Check(first) || PySet_Check(first))) {
        bool appends = PyList_Check(first) && (PyList_Check(last) || PyTuple_Check(last));
        use_all(watch, appends ? "ao" : PyDict_Check(first) ? "up" : "mw", operands, count);
    } else {
        use_all(watch, is_sequence && PyTuple_GET_ITEM(how, 1) != Py_True ? "o" : "w", operands, count);
    }
}

/* min and max return one of two numbers, so the guard is that those keep their order. */
static void choose(ws_watch *watch, PyObject *less, PyObject *const *operands, Py_ssize_t count)
{
    if (count != 2 || !operate_on_numbers(watch, less, operands, 2) ||
        !operate_on_numbers(watch, less, (PyObject *[]){operands[1], operands[0]}, 2))
        use_all(watch, "c", operands, count);
}

void ws_take_result(ws_watch *watch, ws_watched_frame *frame)
{
    if (frame->awaited == WS_DO_OPERATE) ws_set_local_apart(watch, ws_result_address(watch));
    PyObject *result = ws_object_in(*ws_result_address(watch));
    if (frame->awaited == WS_DO_MEASURE) {
        ws_take_length(watch);
    } else if (frame->awaited == WS_DO_MAKE_FUNCTION) {
        (void)ws_out_of_memory(watch, ws_map_put(&watch->new_functions, result, 0));
    } else if (frame->awaited == WS_DO_GET_STATE) {
        ws_call_recording(watch, "get_state", PyTuple_Pack(2, frame->computation, result));
    } else if (frame->awaited == WS_DO_TAKE_ID) {
        if (ws_call_recording(watch, "take_id", PyTuple_Pack(1, result)))
            ws_add_known(watch, result, WS_KIND_ADDRESS, WS_NONE);
    } else if (frame->awaited == WS_DO_IMPORT) {
        PyObject *modules = PyImport_GetModuleDict();
        PyObject *name = ws_hold(watch, PyModule_GetNameObject(result));
        if (!ws_find_known(watch, modules))
            ws_admit(watch, ws_guard_from(0, WS_FETCH_HELD, modules, 0), modules);
        if (name && ws_read_item(watch, modules, name) != result)
            ws_refuse(watch, "%U is imported by another name", name);
    } else if (!frame->computation) {
        ws_admit(watch, frame->arithmetic, result);
    } else if (ws_is_shared_integer(result)) {
        ws_refuse(watch, "the step computes a small negative integer");
    } else if (ws_call_recording(watch, "compute", PyTuple_Pack(2, result, frame->computation))) {
        ws_add_known(watch, result, WS_KIND_COMPUTED, WS_NONE);
    }
}

static const int fewest_operands[] = {
    [WS_DO_CALL] = 1,      [WS_DO_CALL_UNPACKED] = 2, [WS_DO_CONSTRUCT] = 1,     [WS_DO_RESUME] = 1,
    [WS_DO_GET] = 2,       [WS_DO_GET_PLAINLY] = 2,   [WS_DO_SET_ATTRIBUTE] = 2, [WS_DO_SET_PLAINLY] = 2,
    [WS_DO_VARS] = 1,      [WS_DO_GET_ITEM] = 2,      [WS_DO_SET_ITEM] = 3,      [WS_DO_CONTAINS] = 2,
    [WS_DO_OPERATE] = 1,   [WS_DO_OPTIMIZE] = 1,      [WS_DO_USE_VARIABLE] = 1,  [WS_DO_ADD_SAVING_HOOKS] = 1,
    [WS_DO_GET_STATE] = 1, [WS_DO_SET_STATE] = 2,     [WS_DO_TAKE_ID] = 1,       [WS_DO_REDUCE] = 1,
    [WS_DO_ADD_HOOK] = 2,  [WS_DO_REFUSE] = 0,
};

void ws_perform(ws_watch *watch, PyObject *rule, PyObject *const *operands, Py_ssize_t count)
{
    ws_action action = action_of(rule);
    PyObject *extra = PyTuple_GET_ITEM(rule, 2);
    ws_watched_frame *frame = ws_top_frame(watch);
    bool is_uniform =
        action == WS_DO_TORCH || action == WS_DO_CHOOSE || (action == WS_DO_USE && !uses_of(rule)[1]);
    if (count < fewest_operands[action] || (frame->hides_operands && !is_uniform))
        ws_refuse(watch, "a builtin is called in a way that is not followed");
    use_all(watch, uses_of(rule), operands, count);
    if (watch->is_refused) return;
    switch (action) {
    case WS_DO_MEASURE:
    case WS_DO_USE:
        if (extra != Py_None) ws_guard_probes(watch, extra);
        break;
    case WS_DO_UNBIND:
        if (PyMethod_Check(operands[0])) ws_use_operand(watch, operands[0], WS_WHOLE);
        break;
    case WS_DO_CALL: /* `extra` is the keywords, or True if they are the last operand */
        frame->keywords = extra == Py_None ? NULL : extra == Py_True ? operands[--count] : extra;
        ws_watch_callee(watch, operands[0], operands + 1, count - 1);
        break;
    case WS_DO_IDENTIFY: ws_compare_identities(watch, operands[0], operands[1]); break;
    case WS_DO_READ_CACHE: ws_read_cache(watch, operands, count); break;
    case WS_DO_TAKE_ID: ws_take_id(watch, operands[0]); break;
    case WS_DO_REDUCE: ws_reduce_object(watch, operands[0]); break;
    case WS_DO_GET_STATE:
        frame->computation = operands[0];
        frame->awaited = action;
        break;
    case WS_DO_SET_STATE:
        ws_call_recording(watch, "set_state", PyTuple_Pack(2, operands[0], operands[1]));
        break;
    case WS_DO_ADD_SAVING_HOOKS:
        ws_call_recording(watch, "add_saving_hooks", PyTuple_Pack(1, operands[0]));
        break;
    case WS_DO_USE_VARIABLE: ws_use_variable(watch, operands[0]); break;
    case WS_DO_ADD_HOOK:
        ws_watch_hook(watch, operands[1]);
        ws_call_recording(watch, "add_hook", PyTuple_New(0));
        frame->trusts = true;
        break;
    case WS_DO_CALL_UNPACKED: ws_watch_unpacked_call(watch, operands, count); break;
    case WS_DO_CONSTRUCT:
        if (PyType_Check(operands[0]) && (rule = rule_of(watch, operands[0])))
            ws_perform(watch, rule, operands + 1, count - 1);
        break;
    case WS_DO_MAKE_FUNCTION: /* which passes these on */
        ws_read_field(watch, frame->frame.function, offsetof(PyFunctionObject, func_globals));
        ws_read_field(watch, frame->frame.function, offsetof(PyFunctionObject, func_builtins));
        frame->awaited = action;
        break;
    case WS_DO_IMPORT: frame->awaited = action; break;
    case WS_DO_RESUME: frame->passes = PyGen_Check(operands[0]); break;
    case WS_DO_OPERATE: operate(watch, extra, operands, count); break;
    case WS_DO_CHOOSE: choose(watch, extra, operands, count); break;
    case WS_DO_GET:
    case WS_DO_GET_PLAINLY:
        ws_get_attribute(watch, ws_look_through(watch, operands[0]), operands[1],
                         action == WS_DO_GET_PLAINLY);
        break;
    case WS_DO_GET_SUPER:
        if (operands[0] != (PyObject *)&PySuper_Type) ws_refuse(watch, "the name super has another meaning");
        ws_get_super_attribute(watch, operands[1], operands[2], operands[3]);
        frame->passes = true;
        break;
    case WS_DO_SET_ATTRIBUTE:
    case WS_DO_SET_PLAINLY:
        ws_set_attribute(watch, ws_look_through(watch, operands[0]), operands[1],
                         action == WS_DO_SET_PLAINLY);
        break;
    case WS_DO_VARS:
        if (PyType_Check(operands[0])) ws_refuse(watch, "the namespace of a class is not followed");
        ws_get_attribute(watch, ws_look_through(watch, operands[0]), ws_names.__dict__, false);
        break;
    case WS_DO_GET_GLOBAL: get_global(watch, operands[0]); break;
    case WS_DO_SET_GLOBAL: ws_allow_writes(watch, get_global(watch, operands[0])); break;
    case WS_DO_GET_CELL:
    case WS_DO_SET_CELL:
        ws_read_field(watch, operands[0], offsetof(PyCellObject, ob_ref));
        if (action == WS_DO_SET_CELL) ws_allow_writes(watch, operands[0]);
        break;
    case WS_DO_GET_ITEM:
        get_item(watch, operands[0], operands[1]);
        allow_missing(watch, operands[0]);
        frame->passes = true;
        break;
    case WS_DO_SET_ITEM: set_item(watch, operands[0], operands[1], operands[2]); break;
    case WS_DO_CONTAINS: contains(watch, operands[0], operands[1]); break;
    case WS_DO_TORCH: frame->awaits_torch = true; break;
    case WS_DO_OPTIMIZE:
        ws_watch_optimizer(watch, operands[0], count > 1);
        frame->trusts = true;
        break;
    case WS_DO_REFUSE: ws_refuse(watch, "%U", extra); break;
    }
}

/* NOLINTEND(misc-no-recursion) */
