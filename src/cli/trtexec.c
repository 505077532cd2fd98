#include "trtexec.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "print.h"

/* Takes the report's text, and prints it if there is a way to. */
static json_t *take_report(Session *session, char *report, void (*print)(json_t *report))
{
    json_t *parsed = report ? json_loads(report, 0, NULL) : NULL;
    kiln_report_free(report);
    console_erase_bar(&session->console);
    if (parsed && print)
        print(parsed);
    return parsed;
}

static kiln_status list_knobs(Session *session, kiln_error *err)
{
    char *report;
    const char *wanted = session->flags[KNOBS];
    kiln_status status = kiln_knobs(&report, err);
    json_t *listing = take_report(session, report, NULL), *knobs = json_object_get(listing, "tuner_options");
    for (size_t i = json_array_size(knobs); i--;)
        if (*wanted && strcmp(text(json_array_get(knobs, i), "option") + (*wanted != '-'), wanted) != 0)
            json_array_remove(knobs, i);
    if (json_array_size(knobs))
        print_json(listing);
    else if (!status)
        status = fail(err, KILN_BAD_USAGE, "there is no knob \"%s\"; --helpBuildRoute lists them", wanted);
    json_decref(listing);
    return status;
}

/* ---- Building ---- */

/* What inspect says of the ONNX file. Null if it cannot be read, which the build will report. */
static json_t *read_contents(Session *session)
{
    kiln_options *options;
    char *report = NULL;
    if (!kiln_options_create(&options, NULL) && !kiln_options_set(options, "tensorrt", "true", NULL))
        kiln_inspect(session->flags[ONNX], options, &report, NULL); /* which then plans nothing */
    kiln_options_destroy(options);
    return take_report(session, report, NULL);
}

static bool is_quantized(Session *session)
{
    json_t *contents = read_contents(session), *operators = json_object_get(contents, "operators");
    const bool is =
        json_object_get(operators, "DequantizeLinear") || json_object_get(operators, "DynamicQuantizeLinear");
    json_decref(contents);
    return is;
}

/* An entry is "name:file" or "'name':file", and the name may have a *. */
static bool is_loaded(const char *list, const char *input)
{
    for (const char *entry = list; *entry; entry += strspn(entry, ",;")) {
        const char *end = entry + strcspn(entry, ",;"), *colon = memrchr(entry, ':', end - entry);
        const int is_quoted = *entry == '\'';
        const char *name = entry + is_quoted, *name_end = is_quoted ? memchr(name, '\'', end - name) : colon;
        entry = end;
        if (!name_end)
            continue;
        const char *star = memchr(name, '*', name_end - name);
        const size_t before = (star ? star : name_end) - name, after = star ? name_end - star - 1 : 0;
        const size_t length = strlen(input);
        if ((star ? length >= before + after : length == before) && !strncmp(name, input, before) &&
            !strncmp(name_end - after, input + length - after, after))
            return true;
    }
    return false;
}

/* Inputs that are partly random can be timed, but must neither calibrate nor pass for real data. */
static kiln_status give_inputs_to_build(Session *session, kiln_error *err)
{
    const char *list = session->lists[0];
    if (!list || !*list)
        return KILN_OK;
    json_t *contents = session->flags[ONNX] ? read_contents(session) : NULL, *input;
    bool has_all = true;
    EACH(input, json_object_get(contents, "inputs"))
        has_all &= is_loaded(list, text(input, "name"));
    json_decref(contents);
    if (has_all || session->flags[REFERENCES])
        return kiln_options_set(session->options[BUILD], "data", list, err);
    session->flags[INPUTS] = NULL;
    console_log(&session->console, KILN_LOG_WARNING,
                "--loadInputs lacks some inputs, so it is timed, but neither calibrates nor checks");
    return KILN_OK;
}

/* To TensorRT a flag only allows a type, and a model with Q and DQ has chosen its 8-bit layers already. */
static kiln_status choose_precision(Session *session, kiln_error *err)
{
    const char *const *flags = session->flags;
    const char *floats = flags[FP16] || flags[BEST] ? "fp16" : flags[BF16] ? "bf16" : NULL;
    const char *codes = flags[BEST]   ? (flags[INPUTS] ? "auto" : NULL)
                        : flags[FP8]  ? "fp8"
                        : flags[INT8] ? "int8"
                                      : NULL;
    if (flags[BEST] && !flags[INPUTS])
        console_log(&session->console, KILN_LOG_WARNING,
                    "--best means FP16 here, unless there is data to judge 8 bits on");
    if (codes && is_quantized(session))
        codes = NULL;
    kiln_status status =
        codes || floats ? kiln_options_set(session->options[BUILD], "precision", codes ? codes : floats, err) : KILN_OK;
    /* As in trtexec, 8 bits with no data are for timing. This is refused, harmlessly, if a limit was given. */
    if (!status && codes && !flags[INPUTS])
        (void)kiln_options_set(session->options[BUILD], "max-error", "none", NULL);
    if (!status && codes && !flags[BEST])
        status = kiln_options_set(session->options[BUILD], "rest", floats ? floats : "fp32", err);
    return status || flags[NO_TF32] || flags[BEST]
               ? status
               : kiln_options_set(session->options[BUILD], "route", "-tf32=on", err);
}

/* A sweep that continues may learn the engine's path from its cache, so the result is in `*written`. */
static kiln_status build(Session *session, const char *engine, json_t **written, kiln_error *err)
{
    char *report = NULL;
    const bool tunes = session->flags[ROUTES];
    kiln_status status = give_inputs_to_build(session, err);
    if (!status && session->flags[ONNX])
        status = choose_precision(session, err);
    if (!status)
        status = (tunes ? kiln_tune : kiln_build)(session->flags[ONNX], engine, session->options[BUILD], &report, err);
    *written = take_report(session, report, tunes ? print_tuning : print_lowering);
    return status;
}

/* ---- Running ---- */

/* Being stopped is its proper end. */
static kiln_status run_endlessly(Session *session, const char *engine, kiln_error *err)
{
    console_log(&session->console, KILN_LOG_WARNING, "--duration=-1 runs until it is stopped, with Ctrl-C");
    kiln_status status = KILN_OK;
    while (!status)
        status = kiln_bench(engine, session->options[BENCH], NULL, err);
    console_erase_bar(&session->console);
    return status == KILN_CANCELLED ? KILN_OK : status;
}

static kiln_status examine(Session *session, const char *engine, kiln_error *err)
{
    const char *const *flags = session->flags;
    kiln_status status = KILN_OK;
    char *report = NULL;
    session->engine = engine;
    if (flags[DUMP_LAYERS] || flags[EXPORT_LAYERS]) {
        status = kiln_inspect(engine, session->options[INSPECT], &report, err);
        json_t *contents = take_report(session, report, NULL);
        status = status ? status : present_layers(session, contents, err);
        json_decref(contents);
    }
    if (!status && flags[LOAD_ENGINE] && flags[REFERENCES]) {
        status = kiln_compare(engine, session->lists[1], session->options[COMPARE], &report, err);
        json_decref(take_report(session, report, print_comparison));
    }
    if (status || flags[SKIP_INFERENCE])
        return status;
    if (session->is_endless)
        return run_endlessly(session, engine, err);
    status = kiln_bench(engine, session->options[BENCH], &report, err);
    json_t *timing = take_report(session, report, NULL);
    status = status ? status : present_timing(session, timing, err);
    json_decref(timing);
    return status;
}

/* The exports are written last, when the model and the references are no longer in view. */
static kiln_status check_exports(const Session *session, kiln_error *err)
{
    const char *const *flags = session->flags;
    const char *model = flags[ONNX] ? flags[ONNX] : flags[LOAD_ENGINE];
    if (!model)
        return KILN_OK;
    for (Flag flag = EXPORT_OUTPUT; flag <= EXPORT_LAYERS; flag++)
        if (flags[flag])
            TRY(kiln_save_text(model, flags[flag], NULL, session->options[BUILD], err));
    return KILN_OK;
}

static kiln_status build_and_examine(Session *session, kiln_error *err)
{
    const char *const *flags = session->flags;
    if (flags[LOAD_ENGINE] ? flags[ONNX] || flags[ROUTES] : !flags[ONNX] && !flags[ROUTES])
        return fail(err, KILN_BAD_USAGE, "give either --onnx or --loadEngine");
    if (flags[LOAD_ENGINE])
        return examine(session, flags[LOAD_ENGINE], err);
    char scratch[4096], recipe[sizeof scratch + sizeof ".recipe.json"];
    snprintf(scratch, sizeof scratch, "%s/kiln-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : P_tmpdir);
    const bool needs_scratch = flags[ONNX] && !flags[SAVE_ENGINE];
    if (needs_scratch && close(mkstemp(scratch)))
        return fail(err, KILN_IO_FAILED, "cannot create a temporary engine; give --saveEngine");
    json_t *written;
    kiln_status status = build(session, needs_scratch ? scratch : flags[SAVE_ENGINE], &written, err);
    if (!status && *text(written, "output"))
        status = examine(session, text(written, "output"), err);
    json_decref(written);
    snprintf(recipe, sizeof recipe, "%s.recipe.json", scratch);
    if (needs_scratch) {
        unlink(scratch);
        unlink(recipe);
    }
    return status;
}

static void print_banner(const char *outcome, int argc, char **argv)
{
    printf("&&&& %s kiln.trtexec [kiln v%s] # kiln trtexec", outcome, kiln_version());
    for (int i = 0; i < argc; i++)
        printf(" %s", argv[i]);
    puts("");
    fflush(stdout);
}

static kiln_status serve(Session *session, int argc, char **argv, kiln_error *err)
{
    for (JobKind job = 0; job < JOB_COUNT; job++)
        TRY(kiln_options_create(&session->options[job], err));
    TRY(read_flags(session, argc, argv, err));
    if (session->flags[HELP]) {
        print_flags();
        return KILN_OK;
    }
    if (session->flags[KNOBS])
        return list_knobs(session, err);
    const kiln_reporter reporter =
        console_open(&session->console, session->flags[VERBOSE] ? KILN_LOG_DEBUG : KILN_LOG_INFO);
    for (JobKind job = 0; job < JOB_COUNT; job++)
        kiln_options_set_reporter(session->options[job], &reporter);
    print_banner("RUNNING", argc, argv);
    kiln_status status = check_exports(session, err);
    if (!status)
        status = build_and_examine(session, err);
    print_banner(status ? "FAILED" : "PASSED", argc, argv);
    return status;
}

kiln_status trtexec(int argc, char **argv, kiln_error *err)
{
    Session session = {0};
    const kiln_status status = serve(&session, argc, argv, err);
    for (JobKind job = 0; job < JOB_COUNT; job++)
        kiln_options_destroy(session.options[job]);
    free(session.lists[0]);
    free(session.lists[1]);
    return status;
}
