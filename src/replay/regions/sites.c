#include "replay/regions/sites.h"

/* NOLINTBEGIN(misc-no-recursion): the tree is as deep as the calls that are hooked */

enum { MOST_SITES = 4096, MOST_CHILDREN = 256 };

ws_site *ws_find_site(ws_site *parent, const ws_python_call *call, int *count)
{
    PyObject *first = call->argument_count ? ws_object_in(call->frame.locals[0]) : NULL;
    if (first && !call->frame.code->co_argcount && PyTuple_CheckExact(first) && PyTuple_GET_SIZE(first))
        first = PyTuple_GET_ITEM(first, 0); /* of a decorator's *args */
    const void *type = first ? Py_TYPE(first) : NULL;
    ws_site **link = &parent->children;
    int children = 0;
    for (; *link; link = &(*link)->next, children++)
        if ((*link)->caller == call->caller && (*link)->code == call->frame.code && (*link)->type == type)
            return *link;
    if (*count == MOST_SITES || children == MOST_CHILDREN || !(*link = PyMem_Malloc(sizeof **link)))
        return NULL;
    **link = (ws_site){call->caller, type, (PyCodeObject *)Py_NewRef(call->frame.code), .calls = 0};
    ++*count;
    return *link;
}

void ws_drop_children(ws_site *site, int *count)
{
    while (site->children) {
        ws_site *child = site->children;
        site->children = child->next;
        ws_drop_children(child, count);
        ws_clear_replayer(&child->replayer);
        Py_XDECREF(child->place);
        Py_DECREF(child->code);
        PyMem_Free(child);
        --*count;
    }
}

bool ws_is_candidate(const ws_site *site)
{
    return site->calls >= WS_FEWEST_CALLS && !site->has_break;
}

bool ws_has_untried_site(const ws_site *site, long long since)
{
    if (ws_is_candidate(site) && !site->is_refused) return !site->replayer.watches && site->run_in >= since;
    for (const ws_site *child = site->children; child; child = child->next)
        if (ws_has_untried_site(child, since)) return true;
    return false;
}

static bool breaks_anywhere(const ws_site *site, const PyCodeObject *code)
{
    bool found = site->code == code && site->has_break;
    for (const ws_site *child = site->children; !found && child; child = child->next)
        found = breaks_anywhere(child, code);
    return found;
}

static int add_islands(const ws_site *root, ws_site *site, ws_site **islands, int count)
{
    if (ws_is_candidate(site) && site->backwards && !breaks_anywhere(root, site->code)) {
        for (int i = 0; i < count; i++)
            if (islands[i]->code == site->code) return count;
        if (count < WS_MOST_ISLANDS) islands[count++] = site;
        return count;
    }
    for (ws_site *child = site->children; child; child = child->next)
        count = add_islands(root, child, islands, count);
    return count;
}

int ws_find_islands(ws_site *root, ws_site **islands)
{
    return add_islands(root, root, islands, 0);
}

int ws_list_sites(const ws_site *site, long long call, PyObject *replayed, PyObject *refusals)
{
    if (site->place && site->replayed_in == call && PyList_Append(replayed, site->place)) return -1;
    if (site->replayer.refusal && PyList_Append(refusals, site->replayer.refusal)) return -1;
    for (const ws_site *child = site->children; child; child = child->next)
        if (ws_list_sites(child, call, replayed, refusals)) return -1;
    return 0;
}

int ws_traverse_sites(const ws_site *site, visitproc visit, void *arg)
{
    int status = ws_traverse_replayer(&site->replayer, visit, arg);
    for (const ws_site *child = site->children; !status && child; child = child->next)
        status = ws_traverse_sites(child, visit, arg);
    return status;
}

/* NOLINTEND(misc-no-recursion) */
