/* The reader. The file is untrusted: it is read in one pass, and no size in it decides an allocation. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "export/saved.h"
#include "support/sha256.h"

enum { MOST_ATTRS = 16, SEAL_BYTES = sizeof "sha256 \n" - 1 + 64 };

typedef struct {
    const char *start;
    size_t length;
} span;

typedef struct {
    ws_id input; /* WS_FRESH until the tensor is read */
    bool written;
} usage;

typedef struct {
    const char *next, *end;
    ws_saved *saved;
    WS_ARRAY(usage) usages; /* by tensor */
    WS_ARRAY(ws_id) operands;
    const char *last_stored; /* name */
    const char *problem;     /* with the current line */
    bool out_of_memory;
} reader;

static bool reject(reader *in, const char *problem)
{
    in->problem = problem;
    return false;
}

static bool allocated(reader *in, bool succeeded)
{
    in->out_of_memory |= !succeeded;
    return succeeded;
}

/* Tokens. */

static bool take(reader *in, const char *text)
{
    size_t length = strlen(text);
    if ((size_t)(in->end - in->next) < length || memcmp(in->next, text, length) != 0) return false;
    in->next += length;
    return true;
}

/* Takes the terminator too. Control characters are allowed nowhere. */
static bool take_until(reader *in, char terminator, span *text)
{
    text->start = in->next;
    while (in->next < in->end && *in->next != terminator && (unsigned char)*in->next >= ' ')
        in->next++;
    text->length = (size_t)(in->next - text->start);
    return take(in, (char[]){terminator, 0});
}

static bool take_integer(reader *in, int64_t *number)
{
    int sign = take(in, "-") ? -1 : 1;
    const char *first = in->next;
    for (*number = 0; in->next < in->end && *in->next >= '0' && *in->next <= '9'; in->next++)
        if (__builtin_mul_overflow(*number, 10, number) ||
            __builtin_add_overflow(*number, sign * (*in->next - '0'), number))
            return reject(in, "has a number that needs more than 64 bits");
    return in->next > first;
}

static bool take_list(reader *in, const char *open, const char *close, int64_t *numbers, int most, int *count)
{
    if (!take(in, open)) return false;
    for (*count = 0; !take(in, close); ++*count)
        if (*count == most || (*count && !take(in, ",")) || !take_integer(in, &numbers[*count])) return false;
    return true;
}

static bool is_word(span text, const char *word)
{
    return strlen(word) == text.length && !memcmp(text.start, word, text.length);
}

static bool take_type(reader *in, ws_dtype *dtype, ws_shape *shape)
{
    span name;
    if (!take_until(in, ' ', &name)) return false;
    if ((*dtype = ws_dtype_named(name.start, name.length)) == WS_DTYPE_COUNT)
        return reject(in, "has a dtype that this wholestep does not know");
    if (!take_list(in, "[", "] ", shape->sizes, WS_MAX_RANK, &shape->rank)) return false;
    int64_t elements = 1;
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t size = shape->sizes[axis];
        if (size < 0 || size > WS_MOST_SAVED_ELEMENTS ||
            (elements *= size ? size : 1) > WS_MOST_SAVED_ELEMENTS)
            return reject(in, "has a negative size, or a shape of 2^31 elements or more");
    }
    return true;
}

/* Tensors. */

static bool is_valid_draw(const ws_saved_tensor *draw, span name)
{
    double numbers[2];
    memcpy(numbers, draw->parameters, sizeof numbers);
    double a = numbers[0], b = numbers[1];
    if (draw->dtype != WS_F32 && draw->dtype != WS_F64 && draw->dtype != WS_I64) return false;
    if (is_word(name, "integers")) return draw->parameters[0] < draw->parameters[1];
    if (is_word(name, "permutation")) return draw->shape.rank == 1;
    if (!isfinite(a) || !isfinite(b)) return false;
    if (is_word(name, "bernoulli")) return a >= 0 && a <= 1;
    if (is_word(name, "geometric")) return a > 0 && a < 1;
    if (draw->dtype == WS_I64) return false;
    if (is_word(name, "uniform")) return a <= b;
    if (is_word(name, "exponential")) return a > 0;
    return (is_word(name, "normal") || is_word(name, "log_normal") || is_word(name, "cauchy")) && b >= 0;
}

/* A name needs no escape in the JSON of a safetensors file. */
static bool is_valid_name(span name)
{
    return name.length && name.length <= WS_MOST_NAME_BYTES && !memchr(name.start, '"', name.length) &&
           !memchr(name.start, '\\', name.length) && !is_word(name, "__metadata__");
}

static bool read_tensor(reader *in)
{
    ws_saved_tensor tensor = {0};
    span role, name;
    int count = 0;
    if (!take_until(in, ' ', &role) ||
        (tensor.role = ws_role_named(role.start, role.length)) == WS_ROLE_COUNT ||
        !take_type(in, &tensor.dtype, &tensor.shape))
        return false;
    bool is_draw = tensor.role == WS_AS_DRAW;
    if (is_draw && (!take_list(in, "{", "} ", tensor.parameters, 2, &count) || count != 2)) return false;
    if (!take_until(in, '\n', &name) || !is_valid_name(name)) return reject(in, "has an invalid name");
    if (is_draw && !is_valid_draw(&tensor, name)) return reject(in, "has an invalid distribution");
    if (tensor.role == WS_AS_SETTING && (tensor.dtype != WS_F64 || tensor.shape.rank))
        return reject(in, "has a setting that is not one f64");
    if (ws_count(&in->saved->graph)) return reject(in, "has a tensor after the first node");
    if (in->saved->tensors.count == WS_MOST_SAVED_TENSORS) return reject(in, "exceeds 100,000 tensors");
    if (!allocated(in, WS_PUSH(in->usages, (usage){WS_FRESH, false}) && WS_RESERVE(in->saved->tensors, 1) &&
                           (tensor.name = strndup(name.start, name.length))))
        return false;
    in->saved->tensors.items[in->saved->tensors.count++] = tensor;
    if (!ws_is_stored(tensor.role)) return true;
    if (in->last_stored && strcmp(in->last_stored, tensor.name) >= 0)
        return reject(in, "has a name that is repeated or out of order");
    in->last_stored = tensor.name;
    return true;
}

/* Nodes. */

static bool take_operands(reader *in)
{
    if (!take(in, "(")) return false;
    for (in->operands.count = 0; !take(in, ") ");) {
        int64_t id = 0;
        if (!take(in, in->operands.count ? ",v" : "v") || !take_integer(in, &id)) return false;
        if (id < 0 || id >= ws_count(&in->saved->graph))
            return reject(in, "reads a node that is not before it");
        if (!allocated(in, WS_PUSH(in->operands, (ws_id)id))) return false;
    }
    return true;
}

/* Replaces the tensor's number with the attrs that graph.h asks of an INPUT or OUTPUT. */
static bool bind_tensor(reader *in, ws_spec *spec, const ws_shape *shape, int64_t *attrs)
{
    int64_t count = (int64_t)in->saved->tensors.count;
    if (spec->attr_count != 1 || attrs[0] < 0 || attrs[0] >= count) return reject(in, "names no tensor");
    const ws_saved_tensor *tensor = &in->saved->tensors.items[attrs[0]];
    const ws_role_info *role = &ws_roles[tensor->role];
    usage *used = &in->usages.items[attrs[0]];
    if (tensor->dtype != spec->dtype || !ws_shape_equal(&tensor->shape, shape))
        return reject(in, "differs from its tensor in dtype or shape");
    if (spec->op == WS_INPUT) {
        if (!role->read || used->input != WS_FRESH) return reject(in, "reads a result, or a tensor twice");
        used->input = ws_count(&in->saved->graph);
    } else {
        if (!role->written || used->written)
            return reject(in, "writes a read-only tensor, or a tensor twice");
        if (role->read && used->input == WS_FRESH) return reject(in, "updates a tensor that has no input");
        used->written = true;
        attrs[0] += count;
        attrs[spec->attr_count++] = used->input;
    }
    ws_row_major(shape, attrs + spec->attr_count);
    spec->attr_count += shape->rank;
    return true;
}

/* The verifier lets a stride be anything where it addresses nothing, but the passes still multiply by it. */
static bool has_modest_attrs(const ws_spec *spec)
{
    for (int i = 0; i < spec->attr_count; i++)
        if (spec->attrs[i] > WS_MOST_SAVED_ELEMENTS || spec->attrs[i] < -WS_MOST_SAVED_ELEMENTS) return false;
    return true;
}

static bool fits_its_dtype(const ws_spec *constant)
{
    if (constant->attr_count != 1 || ws_is_float(constant->dtype) || constant->dtype == WS_I64) return true;
    int64_t values = constant->dtype == WS_BOOL ? 2 : (int64_t)1 << 8 * ws_dtypes[constant->dtype].bytes;
    int64_t least = constant->dtype == WS_BOOL || constant->dtype == WS_U8 ? 0 : -values / 2;
    return constant->attrs[0] >= least && constant->attrs[0] < least + values;
}

static bool is_in_format(ws_op op)
{
    return op != WS_OP_COUNT && ws_ops[op].kind != WS_KIND_MARKER && op != WS_SCALAR && op != WS_DELEGATE &&
           op != WS_RESULT;
}

static bool read_node(reader *in)
{
    ws_graph *graph = &in->saved->graph;
    int64_t id = 0, attrs[MOST_ATTRS];
    ws_shape shape = {0};
    ws_spec spec = {.sizes = shape.sizes, .attrs = attrs};
    span name;
    if (!take_integer(in, &id) || !take(in, " ") || !take_until(in, ' ', &name)) return false;
    if (id != ws_count(graph)) return reject(in, "has a node that is out of order");
    if (id == WS_MOST_SAVED_NODES) return reject(in, "exceeds 1,000,000 nodes");
    if (!is_in_format(spec.op = ws_op_named(name.start, name.length)))
        return reject(in, "has an operator that this wholestep does not know");
    if (!take_type(in, &spec.dtype, &shape) || !take_operands(in) ||
        !take_list(in, "{", "}\n", attrs, MOST_ATTRS, &spec.attr_count))
        return false;
    if (spec.op == WS_CONST ? !fits_its_dtype(&spec) : spec.op != WS_CHECK && !has_modest_attrs(&spec))
        return reject(in, "has an attribute that is out of range");
    if ((spec.op == WS_INPUT || spec.op == WS_OUTPUT) && !bind_tensor(in, &spec, &shape, attrs)) return false;
    spec.rank = shape.rank;
    spec.operands = in->operands.items;
    spec.operand_count = (int)in->operands.count;
    ws_append(graph, &spec);
    return allocated(in, !graph->failed);
}

/* The file. */

static bool read_interface(reader *in)
{
    span text;
    if (!take_until(in, '\n', &text)) return false;
    if (in->next != in->end) return reject(in, "is not followed by the checksum");
    return allocated(in, (in->saved->interface = strndup(text.start, text.length)));
}

static bool read_line(reader *in)
{
    return take(in, "python ") ? read_interface(in) : take(in, "v") ? read_node(in) : read_tensor(in);
}

static ws_status read_body(reader *in, ws_error *error)
{
    for (int line = 2; !in->saved->interface; line++) {
        if (read_line(in)) continue;
        if (in->out_of_memory) return ws_fail(error, WS_NO_MEMORY, "out of memory while reading a graph");
        return ws_fail(error, WS_INVALID, "line %d %s", line, in->problem ? in->problem : "is malformed");
    }
    for (size_t i = 0; i < in->usages.count; i++)
        if (in->saved->tensors.items[i].role == WS_AS_RESULT && !in->usages.items[i].written)
            return ws_fail(error, WS_INVALID, "line %zu has a result that is never written", i + 2);
    return ws_verify(&in->saved->graph, error);
}

ws_status ws_saved_read(const char *bytes, size_t length, ws_saved *saved, ws_error *error)
{
    reader in = {.next = bytes, .end = bytes + length, .saved = saved};
    int64_t version = 0;
    bool starts_well = take(&in, "wholestep graph ") && take_integer(&in, &version) && version >= 1;
    if (!starts_well || !take(&in, "\n"))
        return ws_fail(error, WS_INVALID, "it does not start as a wholestep graph does");
    if (version > WS_FORMAT_VERSION)
        return ws_fail(error, WS_UNSUPPORTED,
                       "it has format version %lld, and this wholestep reads up to %d: install a newer one",
                       (long long)version, WS_FORMAT_VERSION);
    if (length > WS_MOST_FILE_BYTES)
        return ws_fail(error, WS_INVALID, "it is larger than the limit of 64 MiB");

    reader seal = {.next = in.end - in.next >= SEAL_BYTES ? in.end - SEAL_BYTES : in.end, .end = in.end};
    in.end = seal.next;
    if (!take(&seal, "sha256 ")) return ws_fail(error, WS_INVALID, "it is truncated: it ends in no checksum");
    ws_sha256 hash = ws_sha256_start();
    ws_sha256_add(&hash, bytes, (size_t)(in.end - bytes));
    if (!take(&seal, ws_sha256_finish(hash).hex) || !take(&seal, "\n"))
        return ws_fail(error, WS_INVALID, "it has been edited or damaged: its checksum does not match");

    ws_status status = read_body(&in, error);
    free(in.usages.items);
    free(in.operands.items);
    return status;
}
