/* The table of options, which the command's parser and help also read. */
#include "options/option_table.h"

#include <stddef.h>
#include <string.h>

#define BUILDERS "build tune"
#define QUANTIZERS BUILDERS " quantize repair"
#define LOWERERS QUANTIZERS " autocast"
#define CHECKERS LOWERERS " refit choose"
#define JUDGES CHECKERS " compare"
#define READERS JUDGES " run bench"
#define ALL READERS " inspect"
#define SHAPERS \
    LOWERERS " choose compare run bench inspect" /* all but refit, which keeps its engine's shapes and route */
#define AT(field) offsetof(Settings, field)

// clang-format off
#define OPTION(name, value, group, jobs, setter, offset, help, ...) {{name, value, group, jobs, help}, setter, offset, __VA_ARGS__}

static const Option OPTIONS[] = {
    OPTION("precision", "fp32|fp16|bf16|fp8|tf32|int8|auto", "Precision", LOWERERS, set_precision, 0,
           "What to compute in. Without it, build keeps the model's own types, and autocast takes fp16."),
    OPTION("precisions", "fp32|tf32|fp16|bf16|int8|fp8|int8-weights|int4-weights|auto", "Precision", "choose", add_choices, AT(precisions),
           "Those to try, with commas between. The default is all that suit the model and the device, but auto."),
    OPTION("time-limit", "SECONDS", "Precision", BUILDERS, set_seconds, AT(time_limit),
           "For the search of --precision auto, and for a sweep."),
    OPTION("save-recipe", "FILE", "Precision", BUILDERS, set_text, AT(saved_recipe),
           "Where --precision auto saves its choice. The default is the output's name and .recipe.json."),
    OPTION("config", "FILE", "Precision", LOWERERS, NULL, 0,
           "A JSON object of options. Those given directly win."),

    OPTION("rest", "fp32|fp16|bf16", "8 bits", QUANTIZERS, set_type, AT(lowering.rest),
           "The type of all that is not quantized: fp16 in build, and fp32 in quantize."),
    OPTION("recipe", "NAME|FILE", "8 bits", QUANTIZERS, set_text, AT(lowering.recipe),
           "What to quantize: default, huggingface/vit/ptq/fp8, ModelOpt's in JSON or YAML, or a saved mix."),
    OPTION("recover", NULL, "8 bits", QUANTIZERS, set_switch, AT(lowering.recovers),
           "Spend minutes more, with no labels, to win accuracy back."),
    OPTION("weights", "int4|int8", "Weights", BUILDERS " quantize", set_type, AT(lowering.weights),
           "Quantize only the weights of linear layers, in blocks, chosen with the data."),
    OPTION("weight-scales", "per-channel|per-tensor", "Weights", QUANTIZERS, set_choice, AT(weight_scales),
           "The default is what the recipe says."),
    OPTION("store-quantized", NULL, "Weights", "quantize repair", set_switch, AT(lowering.quantization.stores_codes),
           "Store weights in 8 bits, instead of floats behind Q and DQ."),

    OPTION("calibrator", "mse|max|percentile|entropy", "INT8", QUANTIZERS, set_choice,
           AT(lowering.quantization.fitting.calibrator), "Where to clip activations. The default is max for linear layers, and mse for the rest."),
    OPTION("percentile", "X", "INT8", QUANTIZERS, set_percentile, AT(lowering.quantization.percentile),
           "Clip at this percentile. For --calibrator percentile the default is 99.99."),
    OPTION("smoothing", "X", "INT8", QUANTIZERS, set_share, AT(lowering.quantization.fitting.smoothing),
           "How far to even out channels, from 0 to 1. The default is 0.5 for linear layers, and 0.65 for convolutions."),
    OPTION("keep-biases", NULL, "INT8", QUANTIZERS, set_switch, AT(lowering.quantization.keeps_biases),
           "Do not correct them for the rounding of weights."),
    OPTION("asymmetric", NULL, "INT8", BUILDERS " quantize", set_switch, AT(lowering.quantization.is_asymmetric),
           "UINT8 activations with zero points, which TensorRT refuses."),

    OPTION("nodes-to-exclude", "REGEX", "Autocast", LOWERERS, add_pattern, AT(lowering.controls.excluded_nodes),
           "Keep nodes whose names start like this in FP32. Repeatable."),
    OPTION("op-types-to-exclude", "TYPE,...", "Autocast", LOWERERS, add_words, AT(lowering.controls.excluded_types),
           "Keep these operators in FP32. Repeatable."),
    OPTION("nodes-to-include", "REGEX", "Autocast", LOWERERS, add_pattern, AT(lowering.controls.included_nodes),
           "Lower these nodes to 16 bits, whatever the rules say. Repeatable."),
    OPTION("op-types-to-include", "TYPE,...", "Autocast", LOWERERS, add_words, AT(lowering.controls.included_types),
           "The same for operators."),
    OPTION("data-max", "X", "Autocast", LOWERERS, set_amount, AT(lowering.controls.data_max),
           "Keep nodes in FP32 whose values pass this on the data. For FP16 the default is 16376."),
    OPTION("init-max", "X", "Autocast", LOWERERS, set_amount, AT(lowering.controls.init_max),
           "The same for their constants. The default is the type's largest number."),
    OPTION("max-depth-of-reduction", "N", "Autocast", LOWERERS, set_count, AT(lowering.controls.most_depth),
           "Keep nodes in FP32 that sum more terms than this."),
    OPTION("init-conversion-max-bytes", "N", "Autocast", LOWERERS, set_bytes, AT(lowering.largest_weight),
           "Larger constants keep their type in the file, behind a Cast."),
    OPTION("convert-io", NULL, "Autocast", LOWERERS, set_switch, AT(lowering.converts_ports),
           "Give float inputs and outputs the 16-bit type too."),
    OPTION("opset", "N", "Autocast", LOWERERS, set_opset, AT(lowering.opset),
           "Raise the opset to this, if the types do not raise it further."),

    OPTION("routes", "\"-KNOB=[A|B] ...\"", "Tuning", "tune", set_text, AT(tuning.routes),
           "The knobs to vary or to pin. The default is those that change this model's plan."),
    OPTION("routes-file", "FILE", "Tuning", "tune", set_text, AT(tuning.routes_file), "The same, a knob a line."),
    OPTION("search", "fast|full|mixed|sites", "Tuning", "tune", set_choice, AT(tuning.search),
           "One knob at a time (the default with --routes), every combination, the first and then the second over what helped, or the costliest places one by one (the default without)."),
    OPTION("cache", "FILE", "Tuning", "tune", set_text, AT(tuning.cache), "Record each trial here, as JSON lines."),
    OPTION("continue", NULL, "Tuning", "tune", set_switch, AT(tuning.continues),
           "Go on from the cache, which also has the other arguments."),
    OPTION("dry-run", NULL, "Tuning", "tune", set_switch, AT(tuning.is_dry), "List the routes, and try none."),
    OPTION("keep-engines", NULL, "Tuning", "tune", set_switch, AT(tuning.keeps_engines),
           "Keep the engine of each trial that passes, as the output's name and .iterN."),
    OPTION("trial-time", "SECONDS", "Tuning", "tune", set_seconds, AT(tuning.trial_seconds),
           "How long to time each trial. The default is 0.4."),
    OPTION("trial-timeout", "SECONDS", "Tuning", "tune", set_seconds, AT(tuning.trial_limit),
           "When a trial counts as hung. The default is 900."),

    OPTION("tensorrt", NULL, "Checks", "inspect", set_switch, AT(checks_tensorrt),
           "List what TensorRT would refuse, and exit with 3 if there is any."),
    OPTION("layers", NULL, "Checks", "compare", set_switch, AT(compares_layers),
           "Find where the error starts, and which layers cost the most."),
    OPTION("report", "FILE", "Checks", JUDGES, set_text, AT(page), "Write the findings as one HTML file."),

    OPTION("from", "FILE", "Data", "refit", set_text, AT(new_weights), "The ONNX model that has the new weights.",
           TO_TRIALS),
    OPTION("data", "PATH", "Data", READERS, set_text, AT(data),
           "A .npy file, an .npz file keyed by input name, a photo, or a folder of them.", TO_TRIALS),
    OPTION("hold-out", "SHARE", "Data", CHECKERS, set_held_out_share, AT(lowering.held_out_share),
           "How much of --data only judges the result, up to 0.5. The default is 0.25, and 0 with --validate."),
    OPTION("validate", "PATH", "Data", CHECKERS, set_text, AT(validate),
           "Other data for the final check, never used to choose anything."),
    OPTION("reference", "PATH", "Data", CHECKERS, set_text, AT(reference),
           "Judge against this model, or this folder of outputs, instead of the model given.", TO_TRIALS),
    OPTION("max-error", "[OUTPUT:]METRIC=X", "Data", JUDGES, add_limit, AT(limits),
           "A limit on nrmse, kl, mismatch, rowcos, ripple, rel, l0, l1, l2, linf, cos or top1. Repeatable. Or a "
           "precision, for its default limits, or none.", TO_TRIALS),
    OPTION("atol", "X", "Data", JUDGES, set_amount, AT(limits.atol), "Of l0. The default is 1e-5.", TO_TRIALS),
    OPTION("rtol", "X", "Data", JUDGES, set_amount, AT(limits.rtol), "Of l0. The default is 1e-5.", TO_TRIALS),
    OPTION("score", "COMMAND", "Data", JUDGES, set_text, AT(limits.score),
           "Your own score, in place of the default limit: it gets a folder of outputs, and prints a number.",
           TO_TRIALS),
    OPTION("max-drop", "X", "Data", JUDGES, set_amount, AT(limits.most_drop), "How far that score may fall.",
           TO_TRIALS),

    OPTION("scale", "X", "Photos", READERS, set_scale, AT(photo.scale),
           "Multiplies the stored pixels. With only --mean or --std, they go from 0 to 1.", TO_TRIALS),
    OPTION("mean", "R,G,B", "Photos", READERS, set_channels, AT(photo.mean), "Subtracted after the scale.", TO_TRIALS),
    OPTION("std", "R,G,B", "Photos", READERS, set_channels, AT(photo.std), "Divides after the mean.", TO_TRIALS),
    OPTION("size", "HxW", "Photos", READERS, set_size, 0, "The size to bring photos to, if the model does not fix it.",
           TO_TRIALS),
    OPTION("fit", "stretch|crop|letterbox|letterbox-corner", "Photos", READERS, set_choice, AT(photo.fit),
           "How to bring them to it. The default is stretch.", TO_TRIALS),
    OPTION("bgr", NULL, "Photos", READERS, set_switch, AT(photo.bgr), "Blue first.", TO_TRIALS),
    OPTION("frames", NULL, "Photos", LOWERERS " choose compare run bench", set_switch, AT(takes_frames),
           "Build the arithmetic above into the model, which then takes UINT8 RGB frames with the channels last.",
           TO_TRIALS),

    OPTION("shapes", "NAME:1x3x8x8,...", "Shapes", SHAPERS, set_shapes, AT(shapes),
           "The inputs' shapes. They may override a static export's.", TO_TRIALS),
    OPTION("min-shapes", "SHAPES", "Shapes", SHAPERS, set_shapes, AT(min_shapes), "The smallest shapes to compile for.",
           TO_TRIALS),
    OPTION("opt-shapes", "SHAPES", "Shapes", SHAPERS, set_shapes, AT(opt_shapes), "The shapes to time and to describe.",
           TO_TRIALS),
    OPTION("max-shapes", "SHAPES", "Shapes", SHAPERS, set_shapes, AT(max_shapes), "The largest shapes to compile for.",
           TO_TRIALS),
    OPTION("state", "INPUT=OUTPUT", "Shapes", SHAPERS, add_words, AT(states),
           "That output replaces that input, and the context keeps it. Repeatable; * matches in both."),

    OPTION("profile", NULL, "Timing", "bench", set_switch, AT(timing.profiles), "Time each kernel too."),
    OPTION("warm-up", "SECONDS", "Timing", "bench", set_seconds, AT(timing.warm_up), "The default is 1."),
    OPTION("duration", "SECONDS", "Timing", "bench tune choose", set_seconds, AT(timing.duration),
           "Of the timing; in a sweep, of each finalist's. The default is 2, and 0.5 for each precision of choose."),
    OPTION("iterations", "N", "Timing", "bench", set_count, AT(timing.least_runs), "Time at least this many runs."),
    OPTION("streams", "N", "Timing", "bench", set_small_count, AT(timing.streams), "Run this many contexts at once."),
    OPTION("no-graph", NULL, "Timing", "bench", set_switch, AT(timing.manner.has_no_graph),
           "Time the launches one by one, and nothing else."),
    OPTION("transfers", NULL, "Timing", "bench", set_switch, AT(timing.manner.has_transfers),
           "Time the copies to and from the device too, and nothing else."),
    OPTION("trace", NULL, "Timing", "bench", set_switch, AT(timing.traces), "Give each run's own times in the JSON."),
    OPTION("show-outputs", NULL, "Timing", "bench", set_switch, AT(shows_outputs), "Give the outputs' values in the JSON."),
    OPTION("time", "SECONDS", "Timing", "build", set_seconds, AT(build_seconds), "Time the engine too, for this long."),

    OPTION("device", "cuda[:N]|cpu", "Device", ALL, set_device, 0, "The default is the GPU, if there is one.",
           TO_TRIALS),
    OPTION("threads", "N", "Device", ALL, set_small_count, AT(threads), "For the CPU. The default is all.",
           TO_ALL_WORKERS),
    OPTION("plugin", "LIBRARY", "Device", ALL, add_pattern, AT(plugins), "Load custom operators. Repeatable.",
           TO_ALL_WORKERS),
    OPTION("seed", "N", "Device", ALL, set_seed, AT(seed), "Of the model's random operators. The default is 0.",
           TO_TRIALS),
    OPTION("target", "sm_75|sm_80|sm_86|sm_87|sm_89|sm_90a|sm_100|sm_120", "Device", "build choose inspect", set_target, AT(target),
           "Compile for this GPU, which need not be here, and check on the CPU.", TO_TRIALS),
    OPTION("route", "\"-KNOB=VALUE ...\"", "Device", SHAPERS, add_route, 0,
           "Pin the compiler's choices; \"kiln knobs\" lists them."),
    OPTION("effort", "0|1|2|3|4|5", "Device", BUILDERS " choose", set_effort, 0,
           "How many tactics of each GPU kernel to time. The default is 3."),
    OPTION("timing-cache", "FILE", "Device", BUILDERS " choose", set_text, AT(timing_cache),
           "Where the fastest tactics are kept, instead of in the cache folder."),
    OPTION("debug-dir", "FOLDER", "Device", ALL, set_text, AT(debug_dir),
           "Save each pass, the text of each kernel, and the plan."),
    OPTION("max-workspace", "BYTES", "Device", READERS, set_bytes, AT(most_workspace),
           "The most memory for a model's intermediate tensors, such as 512M.", TO_TRIALS),
    OPTION("no-compile", NULL, "Device", "run bench compare", set_switch, AT(never_compiles),
           "Fail, rather than compile a kernel that the engine and the cache lack.", TO_TRIALS),
    OPTION("allow-placeholder-scales", NULL, "Device", "run", set_switch, AT(allows_placeholder_scales),
           "Run an engine whose 8-bit scales came from random inputs, though its results are wrong.", TO_TRIALS),
    OPTION("ignore-kernels", NULL, "Device", "run bench compare", set_switch, AT(ignores_kernels),
           "Do not run the machine code that an engine holds; compile afresh.", TO_TRIALS),

    OPTION("max-nesting", "N", "Limits", ALL, set_small_count, AT(bounds.nesting), "Of graphs. The default is 64.",
           TO_ALL_WORKERS),
    OPTION("max-rank", "N", "Limits", ALL, set_rank, AT(bounds.rank), "Of a tensor, up to 12. The default is 10.",
           TO_ALL_WORKERS),
    OPTION("max-nodes", "N", "Limits", ALL, set_count, AT(bounds.nodes), "The default is a million.", TO_ALL_WORKERS),
    OPTION("max-turns", "N", "Limits", ALL, set_count, AT(bounds.turns), "Of a loop. The default is a million.",
           TO_ALL_WORKERS),
    OPTION("max-tensor-bytes", "BYTES", "Limits", ALL, set_bytes, AT(bounds.tensor_bytes), "The default is 256G.",
           TO_ALL_WORKERS),
    OPTION("max-unpacked-bytes", "BYTES", "Limits", ALL, set_bytes, AT(bounds.unpacked_bytes),
           "Of an .npz file, a photo or a sparse tensor. The default is 16G.", TO_ALL_WORKERS),
    OPTION("trust-paths", NULL, "Limits", ALL, set_switch, AT(bounds.trusts_paths),
           "Let a model's external data lie outside its folder.", TO_ALL_WORKERS),
};
// clang-format on

const kiln_option_info *kiln_option_at(int index)
{
    return index >= 0 && index < COUNT_OF(OPTIONS) ? &OPTIONS[index].info : NULL;
}

const Option *option_find(const char *name)
{
    for (const Option *option = OPTIONS; option < OPTIONS + COUNT_OF(OPTIONS); option++)
        if (!strcmp(option->info.name, name))
            return option;
    return NULL;
}

bool option_names_a_file(const kiln_option_info *option)
{
    return option->value &&
           (strstr(option->value, "FILE") || !strcmp(option->value, "PATH") || !strcmp(option->value, "FOLDER"));
}
