/* The writer. It shares no code with ws_dump, whose text is free to change. */
#include "export/saved.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "support/sha256.h"

#define ROLE_ROW(id, name, read, written) {name, read, written},
const ws_role_info ws_roles[WS_ROLE_COUNT] = {WS_ROLES(ROLE_ROW)};

ws_role ws_role_named(const char *name, size_t length)
{
    int role = 0;
    while (role < WS_ROLE_COUNT &&
           (strlen(ws_roles[role].name) != length || memcmp(ws_roles[role].name, name, length) != 0))
        role++;
    return (ws_role)role;
}

static void write_list(ws_text *out, const char *brackets, const int64_t *numbers, int count)
{
    ws_print(out, " %c", brackets[0]);
    for (int i = 0; i < count; i++)
        ws_print(out, "%s%" PRId64, i ? "," : "", numbers[i]);
    ws_print(out, "%c", brackets[1]);
}

static void write_tensor(const ws_saved_tensor *tensor, ws_text *out)
{
    ws_print(out, "%s %s", ws_roles[tensor->role].name, ws_dtypes[tensor->dtype].name);
    write_list(out, "[]", tensor->shape.sizes, tensor->shape.rank);
    if (tensor->role == WS_AS_DRAW) write_list(out, "{}", tensor->parameters, 2);
    ws_print(out, " %s\n", tensor->name);
}

static void write_node(const ws_saved *saved, ws_id id, ws_text *out)
{
    const ws_graph *graph = &saved->graph;
    const ws_node *node = ws_at(graph, id);
    ws_print(out, "v%d %s %s", id, ws_ops[node->op].name, ws_dtypes[node->dtype].name);
    write_list(out, "[]", ws_sizes(graph, id), node->rank);
    ws_print(out, " (");
    for (int i = 0; i < (int)node->operand_count; i++)
        ws_print(out, "%sv%d", i ? "," : "", ws_operand(graph, id, i));
    ws_print(out, ")");
    if (node->op == WS_INPUT || node->op == WS_OUTPUT) {
        int64_t first_slot = node->op == WS_OUTPUT ? (int64_t)saved->tensors.count : 0;
        write_list(out, "{}", (int64_t[]){ws_attrs(graph, id)[0] - first_slot}, 1);
    } else {
        write_list(out, "{}", ws_attrs(graph, id), node->attr_count);
    }
    ws_print(out, "\n");
}

void ws_saved_write(const ws_saved *saved, ws_text *out)
{
    ws_print(out, "wholestep graph %d\n", WS_FORMAT_VERSION);
    for (size_t i = 0; i < saved->tensors.count; i++)
        write_tensor(&saved->tensors.items[i], out);
    for (ws_id id = 0; id < ws_count(&saved->graph); id++)
        write_node(saved, id, out);
    ws_print(out, "python %s\n", saved->interface);
    ws_saved_seal(out);
}

void ws_saved_seal(ws_text *out)
{
    ws_sha256 hash = ws_sha256_start();
    ws_sha256_add(&hash, ws_text_string(out), out->bytes.count);
    ws_print(out, "sha256 %s\n", ws_sha256_finish(hash).hex);
}

void ws_saved_free(ws_saved *saved)
{
    for (size_t i = 0; i < saved->tensors.count; i++)
        free(saved->tensors.items[i].name);
    free(saved->tensors.items);
    ws_graph_free(&saved->graph);
    free(saved->interface);
    *saved = (ws_saved){0};
}
