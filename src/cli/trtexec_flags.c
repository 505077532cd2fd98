/* From trtexec's flags to kiln's options. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "arguments.h"
#include "trtexec.h"

enum { BUILDING = 1, RUNNING = 2, BOTH = 3, LONGEST = 256 };

/* Rewrites a value into `room`, and gives it; null to pass nothing on. */
typedef const char *Translation(const char *value, char *room);

static const char *from_milliseconds(const char *value, char *room)
{
    snprintf(room, LONGEST, "%se-3", value);
    return room;
}

static const char *from_gpu_number(const char *value, char *room)
{
    snprintf(room, LONGEST, "%s%s", *value == 'c' ? "" : "cuda:", value);
    return room;
}

/* A timing cache that TensorRT wrote is of no use here, and is worth keeping. */
static const char *unless_foreign(const char *path, char *room)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        return path;
    const size_t size = fread(room, 1, LONGEST, file);
    fclose(file);
    if (!size || memmem(room, size, "kiln_timing_cache", strlen("kiln_timing_cache")))
        return path;
    fprintf(stderr,
            "kiln: warning: %s is not one of kiln's timing caches, so it is left as it is, and kiln uses its cache "
            "folder\n",
            path);
    return NULL;
}

static const char *at_least_one(const char *value, char *room)
{
    snprintf(room, LONGEST, "%s", strcmp(value, "0") ? value : "1");
    return room;
}

static const char *unless_negative(const char *value, char *room)
{
    snprintf(room, LONGEST, "%s", value);
    return *value == '-' ? NULL : room;
}

typedef struct Meaning {
    const char *name;
    Flag flag;
    const char *option; /* of the library */
    int phases;
    const char *fixed; /* the option's value, if the flag takes none */
    Translation *translate;
} Meaning;

// clang-format off
static const Meaning MEANINGS[] = {
    {"onnx", ONNX}, {"saveEngine", SAVE_ENGINE}, {"loadEngine", LOAD_ENGINE},
    {"skipInference", SKIP_INFERENCE, .fixed = ""}, {"buildOnly", SKIP_INFERENCE, .fixed = ""},
    {"timingCacheFile", NO_FLAG, "timing-cache", BUILDING, .translate = unless_foreign},
    {"shapes", NO_FLAG, "shapes", BOTH},
    {"minShapes", NO_FLAG, "min-shapes", BUILDING},
    {"optShapes", NO_FLAG, "opt-shapes", BUILDING},
    {"maxShapes", NO_FLAG, "max-shapes", BUILDING},
    {"builderOptimizationLevel", NO_FLAG, "effort", BUILDING},
    {"device", NO_FLAG, "device", BOTH, .translate = from_gpu_number},
    {"fp16", FP16, .fixed = ""}, {"bf16", BF16, .fixed = ""}, {"int8", INT8, .fixed = ""}, {"fp8", FP8, .fixed = ""},
    {"best", BEST, .fixed = ""}, {"noTF32", NO_TF32, .fixed = ""},
    {"warmUp", NO_FLAG, "warm-up", RUNNING, .translate = from_milliseconds},
    {"duration", DURATION},
    {"iterations", NO_FLAG, "iterations", RUNNING, .translate = at_least_one},
    {"infStreams", NO_FLAG, "streams", RUNNING}, {"streams", NO_FLAG, "streams", RUNNING},
    {"avgRuns", AVERAGED_RUNS}, {"percentile", PERCENTILES},
    {"noCudaGraph", NO_FLAG, "no-graph", RUNNING, "true"}, {"useCudaGraph", NO_FLAG, "no-graph", RUNNING, "false"},
    {"includeDataTransfers", NO_FLAG, "transfers", RUNNING, "true"},
    {"noDataTransfers", NO_FLAG, "transfers", RUNNING, "false"},
    {"loadInputs", INPUTS}, {"loadRefOutputs", REFERENCES}, {"refPair", NO_FLAG},
    {"dumpOutput", DUMP_OUTPUT, "show-outputs", RUNNING, "true"},
    {"exportOutput", EXPORT_OUTPUT, "show-outputs", RUNNING, "true"},
    {"dumpProfile", DUMP_PROFILE, "profile", RUNNING, "true"},
    {"exportProfile", EXPORT_PROFILE, "profile", RUNNING, "true"},
    {"dumpLayerInfo", DUMP_LAYERS, .fixed = ""}, {"exportLayerInfo", EXPORT_LAYERS}, {"exportTimes", EXPORT_TIMES},
    {"helpBuildRoute", KNOBS, .fixed = ""},
    {"setBuildRoute", NO_FLAG, "route", BUILDING},
    {"tuneBuildRoutes", ROUTES, "routes", BUILDING},
    {"tuneBuildRouteFile", ROUTES, "routes-file", BUILDING},
    {"continue", ROUTES, "continue", BUILDING, "true"},
    {"tuningSearch", NO_FLAG, "search", BUILDING},
    {"tuningCacheFile", NO_FLAG, "cache", BUILDING},
    {"tuningTimeOut", NO_FLAG, "time-limit", BUILDING, .translate = unless_negative},
    {"dryRun", SKIP_INFERENCE, "dry-run", BUILDING, "true"},
    {"saveAllEngines", NO_FLAG, "keep-engines", BUILDING, "true"},
    {"accuracyAlgorithm", ALGORITHM}, {"accuracyThreshold", THRESHOLD},
    {"atol", NO_FLAG, "atol", BOTH}, {"rtol", NO_FLAG, "rtol", BOTH},
    {"verbose", VERBOSE, .fixed = ""}, {"help", HELP, .fixed = ""},
};
// clang-format on

static const struct {
    const char *names, *reason;
} MEANINGLESS[] = {
    {"calib calibProfile minShapesCalib optShapesCalib maxShapesCalib", "kiln calibrates on --loadInputs or --data"},
    {"precisionConstraints layerPrecisions layerOutputTypes", "pin nodes to FP32 with --nodes-to-exclude"},
    {"memPoolSize workspace", "it bounds only the scratch memory of TensorRT's kernels; --max-workspace bounds all of "
                              "kiln's intermediate tensors"},
    {"int4", "4-bit weights run as the model has them"},
    {"inputIOFormats outputIOFormats directIO", "inputs and outputs are dense, and have the model's types"},
    {"stronglyTyped explicitBatch versionCompatible vc hardwareCompatibilityLevel separateProfileRun "
     "profilingVerbosity decomposableAttentions",
     "kiln always behaves so"},
    {"useSpinWait noSpinWait threads sleepTime idleTime exposeDMA useManagedMemory maxAuxStreams persistentCacheRatio "
     "allocationStrategy batch maxBatch useProfile profile sparsity tacticSources preview heuristic avgTiming "
     "minTiming "
     "maxTactics tilingOptimizationLevel l2LimitForTiling noBuilderCache noCompilationCache errorOnTimingCacheMiss "
     "useDLACore allowGPUFallback buildDLAStandalone layerDeviceTypes safe restricted consistency cpuOnly plugins "
     "staticPlugins dynamicPlugins setPluginsToSerialize ignoreParsedPluginLibs pluginInstanceNorm pi refit dumpRefit "
     "stripWeights stripAllWeights weightless allowWeightStreaming weightStreamingBudget excludeLeanRuntime useRuntime "
     "leanDLLPath runtimePlatform tempdir tempfileControls asyncFileReader getPlanVersionOnly monitorMemory markDebug "
     "markUnfusedTensorsAsDebugTensors saveDebugTensors saveAllDebugTensors dumpRawBindingsToFile "
     "dumpOptimizationProfile timeDeserialize timeRefit uint8AsymmetricQuantizationDLA adjustForDLA "
     "reportCapabilityDLA distributiveIndependence dumpKernelText enablePluginOverride refitFromOnnx "
     "remoteAutoTuningConfig safetyPlugins tuningResultFile",
     "kiln has nothing like it"},
};

enum { MEANING_COUNT = sizeof MEANINGS / sizeof *MEANINGS };

static bool takes_value(const Meaning *meaning)
{
    return !meaning->fixed || meaning->flag == EXPORT_OUTPUT || meaning->flag == EXPORT_PROFILE;
}

void print_flags(void)
{
    int column =
        printf("usage: kiln trtexec --onnx=MODEL|--loadEngine=ENGINE [flags]\n\nIt takes these of trtexec's flags:");
    for (const Meaning *meaning = MEANINGS; meaning < MEANINGS + MEANING_COUNT; meaning++)
        column = (column > 75 ? 0 : column) +
                 printf("%s --%s%s", column > 75 ? "\n " : "", meaning->name, takes_value(meaning) ? "=" : "");
    puts("\n\nThe options of \"kiln build\" work too, as --name=value.\n"
         "trtexec's other flags, such as --memPoolSize and --workspace, get a warning.");
}

static const kiln_option_info *find_library_option(const char *name)
{
    for (int i = 0; kiln_option_at(i); i++)
        if (!strcmp(name, kiln_option_at(i)->name))
            return kiln_option_at(i);
    return NULL;
}

/* Each job of those phases gets the option, if it takes it. A sweep takes all that a build does. */
static kiln_status pass_on(const Session *session, int phases, const char *name, const char *value, kiln_error *err)
{
    static const char *const commands[JOB_COUNT] = {"tune", "inspect", "compare", "bench"};
    const char *takers = find_library_option(name)->jobs;
    for (JobKind job = 0; job < JOB_COUNT; job++) {
        const bool takes = has_word(takers, commands[job]) || (job == BUILD && has_word(takers, "build"));
        if (takes && phases & (job == BUILD ? BUILDING : RUNNING))
            TRY(kiln_options_set(session->options[job], name, value, err));
    }
    return KILN_OK;
}

/* A flag that is given again adds to its pair, and --refPair starts the next. */
static kiln_status extend_list(char **list, const char *separator, const char *more, kiln_error *err)
{
    const bool is_open = *list && **list && (*list)[strlen(*list) - 1] != ';';
    char *longer;
    if (asprintf(&longer, "%s%s%s", *list ? *list : "", is_open ? separator : "", more) < 0)
        return fail(err, KILN_NO_MEMORY, "out of memory");
    free(*list);
    *list = longer;
    return KILN_OK;
}

static kiln_status apply(Session *session, const Meaning *meaning, const char *value, kiln_error *err)
{
    char room[LONGEST];
    if (!*value && takes_value(meaning))
        return fail(err, KILN_BAD_USAGE, "--%s needs a value, after an equals sign", meaning->name);
    if (meaning->flag != NO_FLAG)
        session->flags[meaning->flag] = value;
    if (meaning->flag == INPUTS || meaning->flag == REFERENCES)
        return extend_list(&session->lists[meaning->flag == REFERENCES], ",", value, err);
    if (meaning->flag == NO_FLAG && !meaning->option)
        return extend_list(&session->lists[0], ";", "", err) ? KILN_NO_MEMORY
                                                             : extend_list(&session->lists[1], ";", "", err);
    value = meaning->fixed ? meaning->fixed : meaning->translate ? meaning->translate(value, room) : value;
    return meaning->option && value ? pass_on(session, meaning->phases, meaning->option, value, err) : KILN_OK;
}

static kiln_status read_flag(Session *session, const char *word, kiln_error *err)
{
    char name[LONGEST] = "";
    const char *equals = strchr(word, '='), *value = equals ? equals + 1 : "";
    sscanf(strcmp(word, "-h") ? word : "--help", "--%255[^=]", name);
    for (const Meaning *meaning = MEANINGS; meaning < MEANINGS + MEANING_COUNT; meaning++)
        if (!strcmp(name, meaning->name))
            return apply(session, meaning, value, err);
    for (size_t i = 0; i < sizeof MEANINGLESS / sizeof *MEANINGLESS; i++) {
        if (*name && has_word(MEANINGLESS[i].names, name) && !(equals && !strcmp(name, "threads"))) {
            fprintf(stderr, "kiln: warning: --%s has no meaning here: %s\n", name, MEANINGLESS[i].reason);
            return KILN_OK;
        }
    }
    if (!find_library_option(name))
        return fail(err, KILN_BAD_USAGE, "\"%s\" is neither one of trtexec's flags nor one of kiln's options", word);
    if (!strcmp(name, "data"))
        session->flags[INPUTS] = value;
    return pass_on(session, BOTH, name, equals ? value : "true", err);
}

/* A duration of -1 has no end, and is run in rounds. */
static kiln_status set_duration(Session *session, kiln_error *err)
{
    const char *seconds = session->flags[DURATION] ? session->flags[DURATION] : "3";
    session->is_endless = strtod(seconds, NULL) == -1;
    TRY(pass_on(session, RUNNING, "trace", session->is_endless ? "false" : "true", err));
    return pass_on(session, RUNNING, "duration", session->is_endless ? "20" : seconds, err);
}

/* As in trtexec, a threshold of zero turns the check off. */
static kiln_status set_limit(const Session *session, kiln_error *err)
{
    const char *algorithm = session->flags[ALGORITHM] ? session->flags[ALGORITHM] : "l0",
               *threshold = session->flags[THRESHOLD];
    char limit[LONGEST], *end;
    if (!threshold)
        return KILN_OK;
    snprintf(limit, sizeof limit, "%s=%s", strcasecmp(algorithm, "linf") ? algorithm : "linf", threshold);
    return pass_on(session, BOTH, "max-error", strtod(threshold, &end) == 0 && !*end ? "none" : limit, err);
}

kiln_status read_flags(Session *session, int argc, char **argv, kiln_error *err)
{
    TRY(pass_on(session, RUNNING, "warm-up", "0.2", err));
    TRY(pass_on(session, RUNNING, "iterations", "10", err));
    for (int i = 0; i < argc; i++)
        TRY(read_flag(session, argv[i], err));
    if (session->lists[0] && *session->lists[0]) /* whether the build gets them depends on the model */
        TRY(pass_on(session, RUNNING, "data", session->lists[0], err));
    if (session->lists[1] && *session->lists[1])
        TRY(pass_on(session, BUILDING, "reference", session->lists[1], err));
    TRY(set_duration(session, err));
    return set_limit(session, err);
}
