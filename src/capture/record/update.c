#include "capture/record/update.h"

#include "capture/tape/template.h"
#include "ir/build.h"

enum { STATES = WS_MOST_SETTINGS, PARAMETER = STATES + WS_MOST_STATES, GRADIENT, OPERANDS, MOST_KEPT = 4096 };

typedef struct {
    const ws_optimizer *kind;
    ws_shape shape;
    ws_group_flags flags;
    uint8_t dtypes[OPERANDS]; /* plus one, or 0 for an operand that is absent */
} update_key;

/* Its outputs are the states, and then the parameter. */
static PyObject *build(const ws_graph *graph, const update_key *key, const ws_operand_ref *operands)
{
    ws_template *template = ws_template_new(0, WS_MOST_STATES + 1, 0);
    if (!template) return NULL;
    ws_id ids[OPERANDS];
    for (int i = 0; i < OPERANDS; i++) {
        ws_shape shape = ws_shape_of(graph, operands[i].value);
        ids[i] = key->dtypes[i] ? ws_input(&template->graph, i, (ws_dtype)(key->dtypes[i] - 1), &shape, NULL)
                                : WS_NONE;
    }
    ids[PARAMETER] =
        key->kind->update(&template->graph, &key->flags, ids, ids[PARAMETER], ids[GRADIENT], ids + STATES);
    for (int i = 0; i <= WS_MOST_STATES; i++)
        template->outputs[i].node = ids[STATES + i];
    if (!template->graph.failed) return (PyObject *)template;
    Py_DECREF(template);
    return PyErr_NoMemory();
}

/* Borrowed. */
static const ws_template *find(const ws_graph *graph, const update_key *key, const ws_operand_ref *operands)
{
    static PyObject *templates;
    if (!templates && !(templates = PyDict_New())) return NULL;
    PyObject *bytes = PyBytes_FromStringAndSize((const char *)key, sizeof *key);
    PyObject *found = bytes ? PyDict_GetItemWithError(templates, bytes) : NULL;
    if (!found && !PyErr_Occurred()) {
        if (PyDict_GET_SIZE(templates) == MOST_KEPT) PyDict_Clear(templates);
        PyObject *made = build(graph, key, operands);
        found = made ? PyDict_SetDefault(templates, bytes, made) : NULL;
        Py_XDECREF(made);
    }
    Py_XDECREF(bytes);
    return (ws_template *)found;
}

ws_id ws_append_update(ws_session *session, const ws_optimizer *kind, const ws_group_flags *flags,
                       const ws_id *settings, ws_id parameter, ws_id gradient, ws_id *states)
{
    const ws_graph *graph = &session->graph;
    update_key key;
    memset(&key, 0, sizeof key); /* its padding too */
    key.kind = kind;
    key.flags = *flags;
    key.shape.rank = ws_at(graph, parameter)->rank;
    memcpy(key.shape.sizes, ws_sizes(graph, parameter), (size_t)key.shape.rank * sizeof(int64_t));
    ws_operand_ref operands[OPERANDS];
    for (int i = 0; i < OPERANDS; i++) {
        ws_id value = i < STATES       ? settings[i]
                      : i < PARAMETER  ? states[i - STATES]
                      : i == PARAMETER ? parameter
                                       : gradient;
        operands[i] = (ws_operand_ref){value, NULL};
        key.dtypes[i] = value == WS_NONE ? 0 : (uint8_t)(ws_dtype_of(graph, value) + 1);
    }
    const ws_template *template = find(graph, &key, operands);
    if (!template || ws_paste(session, template, operands, NULL)) return WS_NONE;
    for (int i = 0; i < WS_MOST_STATES; i++)
        if (template->outputs[i].node != WS_NONE)
            states[i] = session->renamed.items[template->outputs[i].node];
    return session->renamed.items[template->outputs[WS_MOST_STATES].node];
}
