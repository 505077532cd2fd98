/* The command in the manner of TensorRT's trtexec: its flags, its summary and its exports. */
#pragma once

#include "console.h"
#include "fields.h"

/* The flags that the command acts on itself, instead of passing them to the library. */
typedef enum Flag {
    ONNX,
    SAVE_ENGINE,
    LOAD_ENGINE,
    SKIP_INFERENCE,
    FP16,
    BF16,
    INT8,
    FP8,
    BEST,
    NO_TF32,
    INPUTS,
    REFERENCES,
    ALGORITHM,
    THRESHOLD,
    ROUTES,
    KNOBS,
    DURATION,
    AVERAGED_RUNS,
    PERCENTILES,
    DUMP_OUTPUT,
    DUMP_PROFILE,
    DUMP_LAYERS,
    EXPORT_OUTPUT,
    EXPORT_TIMES,
    EXPORT_PROFILE,
    EXPORT_LAYERS,
    VERBOSE,
    HELP,
    FLAG_COUNT,
    NO_FLAG = FLAG_COUNT
} Flag;

/* The library's jobs that one command line can lead to. */
typedef enum JobKind { BUILD, INSPECT, COMPARE, BENCH, JOB_COUNT } JobKind;

typedef struct Session {
    const char *flags[FLAG_COUNT]; /* null if not given; empty if given with no value */
    char *lists[2];                /* of inputs and of references, with a semicolon between pairs; these are owned */
    const char *engine;            /* that is being examined */
    kiln_options *options[JOB_COUNT];
    bool is_endless;
    Console console;
} Session;

/* Fails with KILN_BAD_USAGE. */
kiln_status read_flags(Session *session, int argc, char **argv, kiln_error *err);
void print_flags(void);

/* These take the reports of kiln_bench and kiln_inspect, and print and export what the flags ask for. */
kiln_status present_timing(const Session *session, const json_t *report, kiln_error *err);
kiln_status present_layers(const Session *session, const json_t *report, kiln_error *err);

/* The arguments are those after "trtexec". */
kiln_status trtexec(int argc, char **argv, kiln_error *err);
