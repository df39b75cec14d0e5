#include "capture/record/families.h"

#include "capture/tape/resizing.h"
#include "capture/torch/interrupts.h"
#include "sizes/family.h"

enum { MOST_FAMILIES = 64, LONGEST_KEY = 256, MOST_FAILED_PROBES = 2 };
/* A probe is larger than any call so far, and so must need little memory. */
enum { LARGEST_PROBED_BYTES = 16 << 20 };

typedef struct {
    ws_family family;
    PyObject *model, *leaves;
    size_t key_length, key_bones;
    const void *runner; /* of the step that it comes from */
    uint64_t serial;    /* of the session that gave its latest example */
    int failed_probes;
} template_family;

static template_family *family_in(PyObject *capsule)
{
    return PyCapsule_GetPointer(capsule, NULL);
}

static void free_family(PyObject *capsule)
{
    template_family *one = family_in(capsule);
    ws_family_free(&one->family);
    Py_XDECREF(one->model);
    Py_XDECREF(one->leaves);
    PyMem_Free(one);
}

/* Those whose keys have this skeleton. A new reference, since learning lets other code run. */
static PyObject *list_for(PyObject *families, const ws_example *key)
{
    PyObject *skeleton = PyBytes_FromStringAndSize(key->skeleton.items, (Py_ssize_t)key->skeleton.count);
    PyObject *fresh = skeleton ? PyList_New(0) : NULL;
    PyObject *list = fresh ? Py_XNewRef(PyDict_SetDefault(families, skeleton, fresh)) : NULL;
    Py_XDECREF(skeleton);
    Py_XDECREF(fresh);
    return list;
}

static int is_alike(const template_family *one, const ws_example *example, PyObject *leaves)
{
    return ws_same_skeleton(&one->family.model, example) ? ws_same_leaves(one->leaves, leaves) : 0;
}

/* Using a family */

static PyObject *instantiate(const template_family *one)
{
    return ws_resize_object(one->model, &(ws_cursor){&one->family.model, one->key_length});
}

PyObject *ws_learn(ws_session *session, PyObject *learner, PyObject *args)
{
    double start = ws_seconds();
    ws_exception signalled = ws_defer_interrupts();
    PyObject *recipe = PyObject_CallObject(learner, args);
    ws_allow_interrupts();
    session->costs.learned++;
    session->costs.learning += ws_seconds() - start;
    if (signalled.type) Py_CLEAR(recipe);
    ws_raise_again(signalled);
    return recipe;
}

static PyObject *lesson_of(PyObject *recipe)
{
    return PyTuple_Check(recipe) ? PyTuple_GET_ITEM(recipe, 1) : ((ws_template *)recipe)->lesson;
}

/* Learns the call at the family's present sizes, and widens the domain if that gives what was predicted. */
static int probe(template_family *one, ws_session *session)
{
    const ws_example *model = &one->family.model;
    ws_example example = {0};
    ws_add_bones(&example, model->skeleton.items, one->key_bones);
    for (size_t i = 0; i < one->key_length; i++)
        ws_add_number(&example, model->numbers.items[i], 0);
    PyObject *predicted = instantiate(one), *leaves = predicted ? PyList_New(0) : NULL;
    PyObject *learned = leaves ? ws_learn(session, lesson_of(predicted), NULL) : NULL;
    int agrees =
        !learned || ws_describe_object(learned, &example, leaves) ? -1 : is_alike(one, &example, leaves);
    one->failed_probes += agrees <= 0 || !ws_confirm(&one->family, &example);
    ws_example_free(&example);
    Py_XDECREF(predicted);
    Py_XDECREF(leaves);
    Py_XDECREF(learned);
    return agrees < 0 ? -1 : 0;
}

static bool is_worth_probing(const template_family *one, const ws_arguments *arguments)
{
    double bytes = 0;
    WS_EACH (argument, arguments->tensors)
        bytes += (double)ws_span(&argument->tensor.layout);
    if (one->failed_probes >= MOST_FAILED_PROBES || bytes > LARGEST_PROBED_BYTES) return false;
    WS_EACH (variable, one->family.sizing.variables) /* the largest stride shows how large the rest may be */
        if (one->family.values.items[variable->polynomial] > LARGEST_PROBED_BYTES / 64) return false;
    return true;
}

static int serves(template_family *one, const ws_example *key, ws_session *session)
{
    ws_family *family = &one->family;
    if (!ws_predict(family, key->numbers.items)) return 0;
    if (ws_is_in_domain(family)) return 1;
    if (!is_worth_probing(one, &session->arguments) || !ws_look_further(family)) return 0;
    if (probe(one, session)) return -1;
    return ws_predict(family, key->numbers.items) && ws_is_in_domain(family);
}

PyObject *ws_recipe_from_family(PyObject *families, const ws_example *key, ws_session *session)
{
    if (key->numbers.count > LONGEST_KEY) Py_RETURN_NONE;
    PyObject *list = list_for(families, key), *recipe = list ? Py_NewRef(Py_None) : NULL;
    for (Py_ssize_t i = 0; recipe == Py_None && i < PyList_GET_SIZE(list); i++) {
        PyObject *capsule = Py_NewRef(PyList_GET_ITEM(list, i));
        template_family *one = family_in(capsule);
        int status = serves(one, key, session);
        if (status)
            Py_SETREF(recipe, status < 0                  ? NULL
                              : PyTuple_Check(one->model) ? Py_NewRef(one->model)
                                                          : instantiate(one));
        Py_DECREF(capsule);
    }
    Py_XDECREF(list);
    return recipe;
}

/* Growing a family */

/* How many of the key's numbers would begin to vary if it joined. */
static size_t distance(const template_family *one, const ws_example *example)
{
    const ws_family *family = &one->family;
    size_t differing = 0;
    for (size_t at = 0; at < one->key_length; at++)
        differing += example->numbers.items[at] != family->examples.items[at] &&
                     ws_count_values(family->examples.items, family->count, example->numbers.count, at) == 1;
    return differing;
}

static template_family *add_family(PyObject *list)
{
    template_family *one = ws_allocate(1, sizeof *one);
    PyObject *capsule = one ? PyCapsule_New(one, NULL, free_family) : NULL;
    if (!capsule) PyMem_Free(one);
    Py_ssize_t oldest = 0, count = PyList_GET_SIZE(list);
    while (oldest < count - 1 && family_in(PyList_GET_ITEM(list, oldest))->family.is_fitted)
        oldest++;
    bool is_added = capsule && !(count == MOST_FAMILIES && PySequence_DelItem(list, oldest)) &&
                    !PyList_Append(list, capsule);
    Py_XDECREF(capsule);
    return is_added ? one : NULL;
}

/* Layers of other widths have the same skeleton. So an example joins the nearest family that an earlier call
 * of its step left unfinished, unless a finished one predicts it. Then this gives NULL, with no exception. */
static template_family *choose_family(PyObject *list, const ws_example *example, PyObject *leaves,
                                      const ws_session *session)
{
    template_family *nearest = NULL;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++) {
        template_family *one = family_in(PyList_GET_ITEM(list, i));
        bool is_fitted = one->family.is_fitted;
        if (!is_fitted && (one->runner != session->runner || one->serial == session->serial)) continue;
        int alike = is_alike(one, example, leaves);
        if (alike < 0 || (alike && is_fitted && ws_confirm(&one->family, example))) return NULL;
        if (alike && !is_fitted && (!nearest || distance(one, example) < distance(nearest, example)))
            nearest = one;
    }
    return nearest ? nearest : add_family(list);
}

int ws_add_to_families(PyObject *families, ws_example *key, const ws_session *session, PyObject *recipe)
{
    size_t key_length = key->numbers.count, key_bones = key->skeleton.count;
    if (key_length > LONGEST_KEY) return 0;
    PyObject *list = list_for(families, key), *leaves = list ? PyList_New(0) : NULL;
    template_family *one =
        leaves && !ws_describe_object(recipe, key, leaves) ? choose_family(list, key, leaves, session) : NULL;
    if (one && ws_add_to_family(&one->family, key)) {
        Py_XSETREF(one->model, Py_NewRef(recipe));
        Py_XSETREF(one->leaves, Py_NewRef(leaves));
        one->key_length = key_length;
        one->key_bones = key_bones;
        one->runner = session->runner;
        one->serial = session->serial;
        (void)ws_fit_domain(&one->family);
    }
    Py_XDECREF(list);
    Py_XDECREF(leaves);
    return PyErr_Occurred() ? -1 : 0;
}
