/* Whole jobs, from file to file: one for each of the command's verbs.
 *
 * `model` is the path of an ONNX file or an engine. If `report` is not null it gets one JSON object, for
 * kiln_report_free, or null if there is nothing to tell. A job that fails may still have a report, and one that fails
 * with KILN_CHECK_MISSED always has. A job that fails leaves an existing output as it was. */
#ifndef KILN_JOBS_H
#define KILN_JOBS_H

#include "kiln/options.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Lowers the precision, compiles, checks the accuracy, and writes an engine. */
KILN_API kiln_status kiln_build(const char *model, const char *output, const kiln_options *options, char **report,
                                kiln_error *err);

/* Builds an ONNX model in each precision, measures its time, its memory and its errors on the option "data", and says
 * which to ship. It writes no engine. If no precision passes, it fails with KILN_CHECK_MISSED. */
KILN_API kiln_status kiln_choose(const char *model, const kiln_options *options, char **report, kiln_error *err);

/* Sweeps build routes behind the accuracy check, and writes the engine of the fastest. Each trial runs in the kiln
 * command, which must lie beside the library or in ../bin, or be named by KILN_WORKER. With the option "continue",
 * `model` and `output` may be null. */
KILN_API kiln_status kiln_tune(const char *model, const char *output, const kiln_options *options, char **report,
                               kiln_error *err);

/* Writes `engine` again with the weights of the ONNX file in the option "from", keeping its kernels and its tactics.
 * With the option "data" it takes new 8-bit scales, and checks the accuracy. */
KILN_API kiln_status kiln_refit(const char *engine, const char *output, const kiln_options *options, char **report,
                                kiln_error *err);

/* Converts to FP16 or BF16, keeping in FP32 what needs it, checks the accuracy, and writes ONNX. */
KILN_API kiln_status kiln_autocast(const char *model, const char *output, const kiln_options *options, char **report,
                                   kiln_error *err);

/* Calibrates, quantizes, checks the accuracy, and writes ONNX. */
KILN_API kiln_status kiln_quantize(const char *model, const char *output, const kiln_options *options, char **report,
                                   kiln_error *err);

/* Rewrites another tool's quantized model into the form that TensorRT accepts. With the option "data" it quantizes
 * afresh. If rules are still broken it fails with KILN_CHECK_MISSED, but writes the output all the same. */
KILN_API kiln_status kiln_repair(const char *model, const char *output, const kiln_options *options, char **report,
                                 kiln_error *err);

/* Writes one .npz file of outputs into `folder` for each file of the option "data". */
KILN_API kiln_status kiln_run(const char *model, const char *folder, const kiln_options *options, char **report,
                              kiln_error *err);

/* Measures the errors of `model` from `reference`: another model, or saved outputs. */
KILN_API kiln_status kiln_compare(const char *model, const char *reference, const kiln_options *options, char **report,
                                  kiln_error *err);

/* Measures latency and throughput. */
KILN_API kiln_status kiln_bench(const char *model, const kiln_options *options, char **report, kiln_error *err);

/* Tells what is in the file, and what will run. */
KILN_API kiln_status kiln_inspect(const char *model, const kiln_options *options, char **report, kiln_error *err);

/* Lists the knobs of the option "route". */
KILN_API kiln_status kiln_knobs(char **report, kiln_error *err);

/* Gives the option "recipe" as it would stand in a file, for editing. It is FP8's unless "precision" is int8. */
KILN_API kiln_status kiln_recipe(const kiln_options *options, char **report, kiln_error *err);

/* Tells what this machine has and lacks: the driver, GPUs, NVRTC and the cache. */
KILN_API kiln_status kiln_doctor(char **report, kiln_error *err);

/* Writes text, such as a report, as jobs write their outputs: whole or not at all, and never over a file that a job on
 * this model with these options reads. If `text` is null, it only finds out whether it could. */
KILN_API kiln_status kiln_save_text(const char *model, const char *output, const char *text,
                                    const kiln_options *options, kiln_error *err);

KILN_API void kiln_report_free(char *report);

#ifdef __cplusplus
}
#endif
#endif
