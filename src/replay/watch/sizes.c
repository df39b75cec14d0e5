/* Follows sizes, for a plan that may come to serve many (plan/sizes.h).
 *
 * Each size that Python reads is an integer with an address of its own, and so a variable like any other. */
#include "replay/plan/sizes.h"

#include "capture/record/record.h"
#include "capture/session/mode_stack.h"
#include "replay/watch/watch.h"

void ws_note_sizes_of_call(ws_watch *watch, const ws_call *call)
{
    ws_hiding hiding;
    if (!watch->plan->sizes || watch->is_refused || (ws_hide_modes(&hiding) && ws_failed(watch, NULL)))
        return;
    ws_handling handling = ws_classify(call);
    bool failed =
        handling == WS_FAILED || ws_describe_arguments(&watch->arguments, call, ws_number_rule_of(handling),
                                                       false, &watch->plan->sizes->calls, 0);
    (void)ws_failed(watch, ws_show_modes(&hiding, failed ? NULL : Py_NewRef(Py_None)));
}

void ws_note_loose_use(ws_watch *watch, ws_known *number)
{
    number->loose_uses++;
    if (watch->plan->sizes && PyLong_CheckExact(number->object) && number->guard != WS_NONE &&
        !number->is_given)
        (void)ws_out_of_memory(watch, WS_PUSH(watch->loose, number));
}

/* An integer that the call did not take as data decides its sizes, or is a constant of its graph. */
static void give_loose_integers(ws_watch *watch)
{
    while (watch->loose.count) {
        ws_known *number = watch->loose.items[--watch->loose.count];
        int overflows = 0;
        (void)PyLong_AsLongLongAndOverflow(number->object, &overflows);
        if (!number->loose_uses || number->is_given || number->is_pinned || overflows) continue;
        number->is_given = true;
        ws_guard guard = ws_guard_from(number->guard, WS_FETCH_AGAIN, NULL, 0);
        guard.is_size = true;
        ws_add_guard(watch, guard, WS_IS_EQUAL, number->object);
    }
}

/* Replaces the integer at this address by a variable. */
static void follow_size(ws_watch *watch, PyObject **address)
{
    ws_set_apart(watch, address);
    if (!PyLong_CheckExact(*address) || ws_is_shared_integer(*address)) return;
    ws_admit(watch, ws_guard_from(0, WS_FETCH_SIZE, *address, WS_NONE), *address);
    watch->latest_size = *address;
}

/* A result's sizes may be quotients of its call's, and those of a view may appear nowhere else. */
static void note_shape(ws_example *calls, PyObject *result)
{
    ws_tensor_desc layout;
    if (!ws_is_tensor(result) || !ws_read_layout(result, &layout)) return;
    for (int axis = 0; axis < layout.shape.rank; axis++)
        ws_add_size(calls, layout.shape.sizes[axis], 0);
}

void ws_note_sizes_of_result(ws_watch *watch, const ws_call *call, PyObject **result)
{
    if (!watch->plan->sizes || watch->is_refused) return;
    give_loose_integers(watch);
    bool is_sequence = PyTuple_Check(*result) || PyList_Check(*result);
    Py_ssize_t facts[] = {is_sequence ? Py_SIZE(*result) : WS_NONE, *result == Py_True};
    ws_add_bones(&watch->plan->sizes->calls, facts, sizeof facts);
    for (Py_ssize_t i = 0; i < (is_sequence ? Py_SIZE(*result) : 1); i++)
        note_shape(&watch->plan->sizes->calls, is_sequence ? PySequence_Fast_GET_ITEM(*result, i) : *result);
    if (PySet_Contains(ws_py_replay.size_readers, call->function) != 1) return;
    for (Py_ssize_t i = 0; is_sequence && i < Py_SIZE(*result); i++)
        follow_size(watch, PySequence_Fast_ITEMS(*result) + i);
    if (!is_sequence) follow_size(watch, result);
    if (!watch->answers_python && !watch->trusted_depth) ws_use_operand(watch, *result, WS_WHOLE);
}

/* `len` makes an integer of its own from the one that `__len__` returned. */
void ws_take_length(ws_watch *watch)
{
    ws_local *result = ws_result_address(watch);
    if (watch->latest_size && ws_same_value(watch->latest_size, ws_object_in(*result)))
        ws_replace_local(result, Py_NewRef(watch->latest_size));
    else
        watch->plan->sizes->must_not_vary = true;
}
