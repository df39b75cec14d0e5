#include "capture/torch/masks.h"

#include "capture/torch/tensor.h"
#include "support/twister.h"

/* How the tensor that `get_state` gives begins. */
typedef struct {
    uint64_t seed;
    int32_t left, is_seeded; /* one more than the words that are unused */
    uint64_t next, words[WS_TWISTER_WORDS];
} saved_state;

static const uint64_t ONES[WS_DTYPE_COUNT] = {[WS_BOOL] = 1,
                                              [WS_F16] = 0x3c00,
                                              [WS_BF16] = 0x3f80,
                                              [WS_F32] = 0x3f800000,
                                              [WS_F64] = 0x3ff0000000000000};

/* A new reference. `state` is NULL unless it has the form that we know. */
static PyObject *get_state(PyObject *generator, saved_state **state)
{
    PyObject *tensor = PyObject_CallMethodNoArgs(generator, ws_names.get_state);
    ws_tensor_desc layout;
    bool is_known = tensor && ws_read_layout(tensor, &layout) && ws_span(&layout) >= sizeof **state;
    *state = is_known ? layout.data : NULL;
    if (is_known && ((*state)->left < 1 || (*state)->left > WS_TWISTER_WORDS)) *state = NULL;
    return tensor;
}

static int draw(const ws_tensor_desc *mask, double chance, PyObject *generator, const saved_state *before)
{
    ws_twister twister = {.next = WS_TWISTER_WORDS + 1 - before->left};
    for (int i = 0; i < WS_TWISTER_WORDS; i++)
        twister.words[i] = (uint32_t)before->words[i];
    ws_draw_mask(&twister, chance, mask->data, (size_t)ws_shape_elements(&mask->shape),
                 ws_dtypes[mask->dtype].bytes, ONES[mask->dtype]);
    saved_state *state = NULL;
    PyObject *tensor = get_state(generator, &state);
    int is_ours =
        !tensor ? -1 : state && !memcmp(state, before, sizeof *state); /* or another thread has drawn */
    if (is_ours > 0) {
        state->left = WS_TWISTER_WORDS + 1 - twister.next;
        state->next = (uint64_t)twister.next;
        for (int i = 0; i < WS_TWISTER_WORDS; i++)
            state->words[i] = twister.words[i];
        if (ws_steal_status(PyObject_CallMethodOneArg(generator, ws_names.set_state, tensor))) is_ours = -1;
    }
    Py_XDECREF(tensor);
    return is_ours;
}

PyObject *ws_draw_mask_from(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *object = NULL, *generator = NULL;
    double chance = 0;
    if (!PyArg_ParseTuple(args, "OdO", &object, &chance, &generator)) return NULL;
    ws_tensor_desc mask;
    if (!ws_is_tensor(object) || !ws_read_layout(object, &mask) || mask.device || !ONES[mask.dtype] ||
        !(chance >= 0 && chance <= 1) ||
        ws_span(&mask) != (size_t)ws_shape_elements(&mask.shape) * ws_dtypes[mask.dtype].bytes)
        Py_RETURN_FALSE;
    saved_state *state = NULL;
    PyObject *tensor = get_state(generator, &state);
    int status = !tensor ? -1 : state ? draw(&mask, chance, generator, state) : 0;
    Py_XDECREF(tensor);
    return status < 0 ? NULL : PyBool_FromLong(status);
}
