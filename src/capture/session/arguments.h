/* Reduces a call's arguments to its tensors, its numbers that are data, and a key that holds all the rest.
 * Leaves are counted depth first, arguments before keywords, as in
 * python/wholestep/capture/learn/arguments.py. */
#pragma once
#include <math.h>

#include "capture/session/listener.h"
#include "capture/torch/tensor.h"
#include "sizes/example.h"

/* Eager may refuse a number that a tensor's dtype cannot hold. So one beyond f16 has templates of its own,
 * and one beyond bf16 is not data. */
#define WS_LARGEST_F16 65504.0
#define WS_LARGEST_BF16 0x1.FEp127

static inline bool ws_is_within(double number, double largest)
{
    return fabs(number) <= largest || isinf(number);
}

typedef enum {
    WS_NUMBERS_IN_KEY,
    WS_NUMBERS_ARE_DATA,        /* those given directly */
    WS_LISTED_NUMBERS_ARE_DATA, /* and those in a list */
} ws_number_rule;

static inline ws_number_rule ws_number_rule_of(ws_handling handling)
{
    return handling == WS_FOREACH      ? WS_LISTED_NUMBERS_ARE_DATA
           : handling == WS_ARITHMETIC ? WS_NUMBERS_ARE_DATA
                                       : WS_NUMBERS_IN_KEY;
}

typedef struct {
    ws_tensor tensor;
    bool requires_grad;
    bool repeated; /* the same object as an earlier argument */
} ws_tensor_argument;

typedef struct {
    double value;
    int leaf;
    PyObject *object;
} ws_number_argument;

/* Everything here is borrowed from the call. */
typedef struct {
    WS_ARRAY(char) key;
    WS_ARRAY(ws_tensor_argument) tensors;
    WS_ARRAY(ws_number_argument) numbers;
    PyObject *generator;
    ws_example *example; /* that gets the key too, with `role`; or NULL */
    int role;
    int leaves;
    bool any_requires_grad;
    bool foreign_tensor; /* one that the graph cannot hold */
    bool foreign_object; /* one that the key cannot hold */
} ws_arguments;

/* `kwargs` may be NULL. With `tracks_grad` false, no tensor counts as requiring grad. */
int ws_gather_arguments(ws_arguments *arguments, PyObject *args, PyObject *kwargs, ws_number_rule rule,
                        bool tracks_grad);
/* The same, and appends the key to `example`, with this role for its sizes, strides and integers. */
int ws_describe_arguments(ws_arguments *arguments, const ws_call *call, ws_number_rule rule, bool tracks_grad,
                          ws_example *example, int role);
/* The one that the call draws from. Borrowed. */
static inline PyObject *ws_generator_of(const ws_arguments *arguments)
{
    return arguments->generator ? arguments->generator : ws_py_torch.default_generator;
}

void ws_arguments_free(ws_arguments *arguments);
