#include "capture/record/record.h"

#include "capture/flush/breaks.h"
#include "capture/record/families.h"
#include "capture/session/fallible.h"
#include "capture/tape/tape.h"

/* Past about this many bytes of functions and recipes, all are forgotten and learned again. Templates that
 * were only resized are cheap to make again, and so have a lower limit. */
enum { MOST_REMEMBERED = 128 << 20, MOST_RESIZED = 16 << 20, BYTES_A_RECIPE = 4096, BYTES_A_NODE = 256 };

/* What is known of a function. A recipe is a template, a handling, or a function that resizes an `out=`
 * argument. Settings are None, or a function that gives more bytes for the key. */
enum { HANDLING, RECIPES_BY_KEY, SETTINGS, RESIZED_BY_KEY, FAMILIES };
/* For functions, then for operators: a dict of those tuples. */
static PyObject *sites[2];
static size_t remembered, resized;

static void count_remembered(size_t bytes)
{
    if ((remembered += BYTES_A_RECIPE + bytes) < MOST_REMEMBERED) return;
    remembered = resized = 0;
    for (int i = 0; i < 2; i++)
        if (sites[i]) PyDict_Clear(sites[i]);
}

static void count_resized(size_t bytes)
{
    if ((resized += BYTES_A_RECIPE + bytes) < MOST_RESIZED) return;
    resized = 0;
    PyObject *site = NULL;
    for (int i = 0; i < 2; i++)
        for (Py_ssize_t at = 0; sites[i] && PyDict_Next(sites[i], &at, NULL, &site);)
            PyDict_Clear(PyTuple_GET_ITEM(site, RESIZED_BY_KEY));
}

/* Borrowed. */
static PyObject *find_site(const ws_call *call)
{
    PyObject **table = &sites[call->is_operator];
    if (!*table && !(*table = PyDict_New())) return NULL;
    PyObject *site = PyDict_GetItemWithError(*table, call->function);
    if (site || PyErr_Occurred()) return site;
    count_remembered(0);
    PyObject *settings = PyDict_GetItem(ws_py_learning.settings_of, call->function);
    PyObject *fresh =
        Py_BuildValue("N{}O{}{}",
                      PyObject_CallFunctionObjArgs(ws_py_learning.classify, call->function,
                                                   call->is_operator ? Py_True : Py_False, NULL),
                      settings ? settings : Py_None);
    site = fresh ? PyDict_SetDefault(*table, call->function, fresh) : NULL;
    Py_XDECREF(fresh);
    return site;
}

ws_handling ws_classify(const ws_call *call)
{
    PyObject *site = find_site(call);
    return site ? (ws_handling)PyLong_AsLong(PyTuple_GET_ITEM(site, HANDLING)) : WS_FAILED;
}

static PyObject *learn(ws_session *session, const ws_call *call, bool tracks_grad)
{
    const ws_arguments *arguments = &session->arguments;
    PyObject *leaves = PyTuple_New((Py_ssize_t)arguments->numbers.count);
    for (size_t i = 0; leaves && i < arguments->numbers.count; i++) {
        PyObject *leaf = PyLong_FromLong(arguments->numbers.items[i].leaf);
        if (leaf)
            PyTuple_SET_ITEM(leaves, i, leaf);
        else
            Py_CLEAR(leaves);
    }
    if (!leaves) return NULL;
    PyObject *args =
        Py_BuildValue("OOONii", call->function, call->args, call->kwargs ? call->kwargs : Py_None, leaves,
                      call->is_operator, tracks_grad);
    PyObject *recipe = args ? ws_learn(session, ws_py_learning.learn, args) : NULL;
    Py_XDECREF(args);
    return recipe;
}

/* For a key that the site has not met. `example` describes the call. */
static PyObject *make_recipe(ws_session *session, const ws_call *call, PyObject *site, PyObject *key,
                             ws_example *example, bool tracks_grad)
{
    PyObject *families = PyTuple_GET_ITEM(site, FAMILIES);
    PyObject *recipe = ws_recipe_from_family(families, example, session);
    bool is_learned = recipe == Py_None;
    if (is_learned) Py_SETREF(recipe, learn(session, call, tracks_grad));
    if (!recipe) return NULL;
    ws_template *template = Py_IS_TYPE(recipe, &ws_template_type) ? (ws_template *)recipe : NULL;
    /* A list of indices is in the key, and again in the template. */
    size_t bytes =
        2 * (size_t)PyBytes_GET_SIZE(key) + (template ? template->graph.nodes.count * BYTES_A_NODE : 0);
    bool failed = is_learned && (template || PyTuple_Check(recipe)) &&
                  ws_add_to_families(families, example, session, recipe);
    if (PyTuple_Check(recipe)) Py_SETREF(recipe, Py_NewRef(PyTuple_GET_ITEM(recipe, 0)));
    if (failed ||
        PyDict_SetItem(PyTuple_GET_ITEM(site, is_learned ? RECIPES_BY_KEY : RESIZED_BY_KEY), key, recipe))
        Py_CLEAR(recipe);
    (is_learned ? count_remembered : count_resized)(bytes);
    return recipe;
}

static PyObject *find_recipe(ws_session *session, const ws_call *call, PyObject *site, ws_number_rule rule,
                             bool tracks_grad)
{
    ws_arguments *arguments = &session->arguments;
    if (ws_gather_arguments(arguments, call->args, call->kwargs, rule, tracks_grad)) return NULL;
    if (arguments->foreign_tensor) return PyLong_FromLong(WS_OPAQUE);
    if (arguments->foreign_object) return PyLong_FromLong(WS_GENERAL);
    PyObject *key = PyBytes_FromStringAndSize(arguments->key.items, (Py_ssize_t)arguments->key.count);
    PyObject *settings = PyTuple_GET_ITEM(site, SETTINGS);
    if (key && settings != Py_None) PyBytes_ConcatAndDel(&key, PyObject_CallNoArgs(settings));
    if (!key) return NULL;
    PyObject *recipe = PyDict_GetItem(PyTuple_GET_ITEM(site, RECIPES_BY_KEY), key);
    if (!recipe) recipe = PyDict_GetItem(PyTuple_GET_ITEM(site, RESIZED_BY_KEY), key);
    if (!Py_XNewRef(recipe)) {
        ws_example example = {0};
        ws_add_bones(&example, PyBytes_AS_STRING(key) + arguments->key.count,
                     (size_t)PyBytes_GET_SIZE(key) - arguments->key.count);
        if (!ws_describe_arguments(arguments, call, rule, tracks_grad, &example, WS_GIVEN))
            recipe = make_recipe(session, call, site, key, &example, tracks_grad);
        ws_example_free(&example);
    }
    Py_DECREF(key);
    return recipe;
}

/* Whether state that the key leaves out changes what the call does. */
static int is_ambient_state_unusual(const ws_template *template)
{
    PyObject *level = PyDict_GetItemWithError(ws_py_torch.forward_ad_globals, ws_names._current_level);
    if (!level || PyLong_AsLong(level) >= 0) return PyErr_Occurred() ? -1 : 1;
    if (template->is_view) return 0;
    int unusual = ws_steal_bool(PyObject_CallNoArgs(ws_py_torch.is_autocast_enabled));
    if (unusual || !template->differentiable) return unusual;
    return ws_steal_bool(PyObject_CallOneArg(ws_py_torch.saved_tensor_hooks, Py_True));
}

/* A template reads every argument before it writes, which matches eager only if they do not overlap. */
static bool writes_what_it_reads(const ws_template *template, const ws_arguments *arguments)
{
    const ws_tensor_argument *tensors = arguments->tensors.items;
    for (size_t i = 0; i < arguments->tensors.count; i++) {
        const ws_tensor_desc *written = &tensors[i].tensor.layout;
        for (size_t j = 0; template->sources[i].written && j < arguments->tensors.count; j++) {
            const ws_tensor_desc *other = &tensors[j].tensor.layout;
            if (i != j && !tensors[j].repeated && ws_spans_overlap(written, other) &&
                !(template->elementwise && ws_same_layout(written, other)) &&
                !ws_are_interleaved(written, other))
                return true;
        }
    }
    return false;
}

/* Eager has rules of its own for writing to a view or a leaf under autograd. And a placeholder that writes to
 * a frozen leaf would drop its `.grad`, and leave any graph that still leads to it unsafe to run. */
static int writes_to_view_or_leaf(const ws_template *template, const ws_arguments *arguments)
{
    for (size_t i = 0; arguments->any_requires_grad && i < arguments->tensors.count; i++) {
        const ws_tensor_argument *argument = &arguments->tensors.items[i];
        if (!template->sources[i].written) continue;
        int special = ws_steal_bool(PyObject_CallOneArg(ws_py_torch.is_view, argument->tensor.object));
        if (!special && argument->requires_grad)
            special = ws_steal_bool(PyObject_GetAttr(argument->tensor.object, ws_names.is_leaf));
        else if (!special && template->differentiable)
            special = ws_steal_bool(
                PyObject_CallOneArg(ws_py_storages.may_be_frozen_leaf, argument->tensor.object));
        if (special) return special;
    }
    return 0;
}

/* Eager raises rather than save one for backward, or write to one outside inference mode. */
static int misuses_inference_tensor(const ws_template *template, const ws_arguments *arguments)
{
    for (size_t i = 0; i < arguments->tensors.count; i++) {
        if (!template->sources[i].saved && !template->sources[i].written) continue;
        int is_inference = ws_steal_bool(
            PyObject_CallOneArg(ws_py_torch.is_inference, arguments->tensors.items[i].tensor.object));
        if (!is_inference) continue;
        int may =
            is_inference < 0 ? -1 : ws_steal_bool(PyObject_CallNoArgs(ws_py_torch.is_inference_mode_enabled));
        return may < 0 ? -1 : !may;
    }
    return 0;
}

static bool writes_unaligned(const ws_template *template, const ws_arguments *arguments)
{
    for (size_t i = 0; template->writes && i < arguments->tensors.count; i++)
        if (template->sources[i].written && !ws_is_aligned(&arguments->tensors.items[i].tensor.layout))
            return true;
    return false;
}

static int needs_general_path(const ws_template *template, const ws_call *call, const ws_arguments *arguments)
{
    int needs = call->is_operator ? 0 : is_ambient_state_unusual(template);
    if (!needs && !call->is_operator) needs = misuses_inference_tensor(template, arguments);
    if (needs || !template->writes) return needs;
    return writes_what_it_reads(template, arguments) ? 1 : writes_to_view_or_leaf(template, arguments);
}

static PyObject *returned_item(const ws_template *template, PyObject *index, PyObject *const *outputs,
                               const ws_operand_ref *sources)
{
    if (index == Py_None) return Py_NewRef(Py_None);
    long number = PyLong_AsLong(index);
    return Py_NewRef(number < template->output_count ? outputs[number]
                                                     : sources[number - template->output_count].tensor);
}

static PyObject *build_result(const ws_template *template, PyObject *const *outputs,
                              const ws_operand_ref *sources)
{
    PyObject *returns = template->returns;
    if (!PyTuple_Check(returns)) return returned_item(template, returns, outputs, sources);
    PyObject *items = PyTuple_New(PyTuple_GET_SIZE(returns));
    if (!items) return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(returns); i++)
        PyTuple_SET_ITEM(items, i, returned_item(template, PyTuple_GET_ITEM(returns, i), outputs, sources));
    Py_SETREF(items, PyObject_CallOneArg(template->container, items));
    return items;
}

static PyObject *draw(const ws_session *session, PyObject *maker, PyObject *generator)
{
    PyObject *drawn = NULL;
    WS_NOTIFY(session, drawing, maker, generator, &drawn);
    return drawn || PyErr_Occurred() ? drawn : PyObject_CallOneArg(maker, generator);
}

static int gather_sources(ws_session *session, const ws_template *template, ws_operand_ref *sources)
{
    const ws_arguments *arguments = &session->arguments;
    for (int i = 0; i < template->source_count; i++) {
        PyObject *own = template->sources[i].object;
        if (!own) {
            const ws_tensor *tensor = &arguments->tensors.items[i].tensor;
            sources[i].tensor = Py_NewRef(tensor->object);
            /* Reading a tensor makes the graph hold it, and so store it. */
            if (template->sources[i].unread) continue;
            sources[i].value = ws_read(session, tensor);
        } else {
            PyObject *generator = ws_generator_of(arguments);
            if (!ws_is_tensor(own) && ws_journal_generator(session, generator)) return -1;
            sources[i].tensor = ws_is_tensor(own) ? Py_NewRef(own) : draw(session, own, generator);
            if (sources[i].tensor) WS_NOTIFY(session, input, sources[i].tensor, own, generator);
            sources[i].value = sources[i].tensor ? ws_read_object(session, sources[i].tensor) : WS_NONE;
        }
        if (sources[i].value == WS_NONE) return -1;
    }
    return 0;
}

/* As in `multinomial`. Our draws come first, so a failed check must take them back. */
static bool checks_before_drawing(const ws_template *template)
{
    bool has_checked = false;
    for (ws_id id = 0; PyTuple_GET_SIZE(template->fallibles) && id < ws_count(&template->graph); id++) {
        ws_op op = ws_op_of(&template->graph, id);
        has_checked |= op == WS_CHECK;
        PyObject *own = op == WS_INPUT ? template->sources[ws_attrs(&template->graph, id)[0]].object : NULL;
        if (own && !ws_is_tensor(own)) return has_checked;
    }
    return false;
}

static PyObject *apply_to_arguments(ws_session *session, ws_template *template)
{
    size_t source_count = (size_t)template->source_count, scalar_count = (size_t)template->scalar_count;
    size_t output_count = (size_t)template->output_count;
    ws_operand_ref *sources =
        ws_allocate(1, source_count * sizeof *sources + scalar_count * sizeof(ws_scalar_ref) +
                           output_count * sizeof(PyObject *));
    if (!sources) return NULL;
    ws_scalar_ref *scalars = (void *)(sources + source_count);
    PyObject **outputs = (void *)(scalars + scalar_count), *result = NULL;
    for (size_t i = 0; i < scalar_count; i++) {
        const ws_template_scalar *scalar = &template->scalars[i];
        double number = scalar->argument == WS_NONE
                            ? scalar->value
                            : session->arguments.numbers.items[scalar->argument].value;
        scalars[i] = (ws_scalar_ref){ws_add_scalar(session, number), number};
    }
    WS_NOTIFY(session, scalars, template);
    PyObject *rewind = checks_before_drawing(template) ? ws_rewinding(ws_generator_of(&session->arguments))
                                                       : Py_NewRef(Py_None);
    if (rewind && !gather_sources(session, template, sources) &&
        !ws_apply(session, template, sources, scalars, NULL, outputs) &&
        (rewind == Py_None || !ws_journal_undo(session, rewind)))
        result = build_result(template, outputs, sources);
    Py_XDECREF(rewind);
    for (size_t i = 0; i < source_count; i++)
        Py_XDECREF(sources[i].tensor);
    for (size_t i = 0; i < output_count; i++)
        Py_XDECREF(outputs[i]);
    PyMem_Free(sources);
    return result;
}

static PyObject *make_views(ws_session *session, ws_template *template, const ws_call *call)
{
    size_t source_count = (size_t)template->source_count;
    PyObject **sources = ws_allocate(source_count + (size_t)template->output_count, sizeof *sources);
    PyObject *result = sources ? PyObject_Call(call->function, call->args, call->kwargs) : NULL;
    if (result) {
        PyObject **outputs = sources + source_count, *returns = template->returns;
        for (size_t i = 0; i < source_count; i++)
            sources[i] = session->arguments.tensors.items[i].tensor.object;
        if (!PyTuple_Check(returns)) outputs[0] = result;
        for (Py_ssize_t i = 0; PyTuple_Check(returns) && i < PyTuple_GET_SIZE(returns); i++) {
            PyObject *index = PyTuple_GET_ITEM(returns, i);
            long number = index == Py_None ? template->output_count : PyLong_AsLong(index);
            if (number < template->output_count) outputs[number] = PySequence_Fast_GET_ITEM(result, i);
        }
        if (ws_tape_views(session, template, sources, outputs)) Py_CLEAR(result);
    }
    PyMem_Free((void *)sources);
    return result;
}

static ws_handling use_template(ws_session *session, ws_template *template, const ws_call *call,
                                PyObject **result)
{
    if (writes_unaligned(template, &session->arguments)) return WS_OPAQUE;
    int general = needs_general_path(template, call, &session->arguments);
    if (general) return general < 0 ? WS_FAILED : WS_GENERAL;
    if (template->is_view) return (*result = make_views(session, template, call)) ? WS_RECORDED : WS_FAILED;
    if (ws_before_recording(session)) return WS_FAILED;
    if ((*result = apply_to_arguments(session, template))) return WS_RECORDED;
    if (!PyErr_ExceptionMatches(PyExc_BufferError)) return WS_FAILED;
    PyErr_Clear();
    return WS_ALIASED;
}

static bool is_handling(PyObject *recipe, ws_handling handling)
{
    return recipe && PyLong_Check(recipe) && PyLong_AsLong(recipe) == handling;
}

static ws_handling resize_out(PyObject *recipe, const ws_call *call)
{
    int has_resized = ws_steal_bool(PyObject_Call(recipe, call->args, call->kwargs));
    return has_resized < 0 ? WS_FAILED : has_resized ? WS_PER_VALUE : WS_OPAQUE;
}

ws_handling ws_record(ws_session *session, const ws_call *call, PyObject **result)
{
    int tracks_grad = call->is_operator ? 0 : ws_steal_bool(PyObject_CallNoArgs(ws_py_torch.is_grad_enabled));
    PyObject *site = tracks_grad < 0 ? NULL : Py_XNewRef(find_site(call));
    if (!site) return WS_FAILED;
    ws_number_rule rule = ws_number_rule_of((ws_handling)PyLong_AsLong(PyTuple_GET_ITEM(site, HANDLING)));
    ws_handling handling = WS_PER_VALUE;
    while (handling == WS_PER_VALUE) {
        PyObject *recipe = find_recipe(session, call, site, rule, tracks_grad);
        if (!recipe)
            handling = WS_FAILED;
        else if (Py_IS_TYPE(recipe, &ws_template_type))
            handling = use_template(session, (ws_template *)recipe, call, result);
        else if (is_handling(recipe, WS_PER_VALUE))
            rule = WS_NUMBERS_IN_KEY;
        else if (PyLong_Check(recipe))
            handling = (ws_handling)PyLong_AsLong(recipe);
        else
            handling = resize_out(recipe, call);
        Py_XDECREF(recipe);
    }
    Py_DECREF(site);
    return handling;
}

PyObject *ws_record_add(ws_session *session, PyObject *a, PyObject *b)
{
    ws_call call = {ws_py_torch.add, PyTuple_Pack(2, a, b), NULL, false};
    PyObject *site = call.args ? Py_XNewRef(find_site(&call)) : NULL, *result = NULL;
    PyObject *recipe = site ? find_recipe(session, &call, site, WS_NUMBERS_IN_KEY, true) : NULL;
    if (recipe && Py_IS_TYPE(recipe, &ws_template_type))
        result = apply_to_arguments(session, (ws_template *)recipe);
    else if (recipe)
        PyErr_SetString(PyExc_RuntimeError, "wholestep cannot add these gradients");
    Py_XDECREF(recipe);
    Py_XDECREF(site);
    Py_XDECREF(call.args);
    return result;
}
