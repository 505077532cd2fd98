#include "commands.h"

#include "print.h"

static kiln_status build(const Request *request, char **report, kiln_error *err)
{
    return kiln_build(request->files[0], request->output, request->options, report, err);
}

static kiln_status choose(const Request *request, char **report, kiln_error *err)
{
    return kiln_choose(request->files[0], request->options, report, err);
}

static kiln_status run(const Request *request, char **report, kiln_error *err)
{
    return kiln_run(request->files[0], request->output, request->options, report, err);
}

static kiln_status bench(const Request *request, char **report, kiln_error *err)
{
    return kiln_bench(request->files[0], request->options, report, err);
}

static kiln_status quantize(const Request *request, char **report, kiln_error *err)
{
    return kiln_quantize(request->files[0], request->output, request->options, report, err);
}

static kiln_status autocast(const Request *request, char **report, kiln_error *err)
{
    return kiln_autocast(request->files[0], request->output, request->options, report, err);
}

static kiln_status tune(const Request *request, char **report, kiln_error *err)
{
    return kiln_tune(request->files[0], request->output, request->options, report, err);
}

static kiln_status repair(const Request *request, char **report, kiln_error *err)
{
    return kiln_repair(request->files[0], request->output, request->options, report, err);
}

static kiln_status refit(const Request *request, char **report, kiln_error *err)
{
    return kiln_refit(request->files[0], request->output, request->options, report, err);
}

static kiln_status compare(const Request *request, char **report, kiln_error *err)
{
    return kiln_compare(request->files[0], request->files[1], request->options, report, err);
}

static kiln_status inspect(const Request *request, char **report, kiln_error *err)
{
    return kiln_inspect(request->files[0], request->options, report, err);
}

static kiln_status knobs(const Request *request, char **report, kiln_error *err)
{
    (void)request;
    return kiln_knobs(report, err);
}

static kiln_status doctor(const Request *request, char **report, kiln_error *err)
{
    (void)request;
    return kiln_doctor(report, err);
}

static const Command commands[] = {
    {"build", "MODEL -o ENGINE", "Lower the precision, compile, check the accuracy, and write an engine.",
     "vit.onnx --precision fp8 --data calibration/ -o vit.kiln", 1, "The engine to write.", build, print_lowering},
    {"choose", "MODEL --data PATH", "Try each precision, and say which to ship.",
     "vit.onnx --data calibration/ --report vit.html", 1, NULL, choose, print_choice},
    {"run", "MODEL --data PATH -o FOLDER", "Run a model on data, and save its outputs.",
     "vit.kiln --data inputs/ -o outputs/", 1, "The folder that gets one .npz file for each file of data.", run,
     print_run},
    {"bench", "MODEL", "Measure latency and throughput.", "vit.kiln --shapes pixel_values:128x3x224x224 --profile", 1,
     NULL, bench, print_bench},
    {"autocast", "MODEL -o ONNX", "Convert to FP16 or BF16, check the accuracy, and write mixed-precision ONNX.",
     "stereo.onnx --precision fp16 --data pairs/ -o stereo.fp16.onnx", 1, "The ONNX file to write.", autocast,
     print_lowering},
    {"quantize", "MODEL -o ONNX --precision TYPE", "Calibrate, quantize, check the accuracy, and write Q/DQ ONNX.",
     "vit.onnx --precision fp8 --data calibration/ -o vit.fp8.onnx", 1, "The ONNX file to write.", quantize,
     print_lowering},
    {"repair", "MODEL -o ONNX", "Rewrite another tool's quantized model into the form that TensorRT accepts.",
     "yolox.int8.onnx --data calibration/ -o yolox.repaired.onnx", 1, "The ONNX file to write.", repair,
     print_lowering},
    {"compare", "MODEL REFERENCE", "Measure a model's errors from another model, or from saved outputs.",
     "vit.kiln vit.onnx --data inputs/", 2, NULL, compare, print_comparison},
    {"tune", "MODEL -o ENGINE", "Sweep build routes behind the accuracy check, and write the fastest engine.",
     "vit.onnx --precision fp16 --data inputs/ --routes \"-attention=[fused|decomposed]\" --cache sweep.jsonl -o "
     "vit.kiln",
     1, "The engine to write.", tune, print_tuning, .may_lack_files = true},
    {"refit", "ENGINE --from MODEL -o ENGINE", "Put new weights in an engine, with no kernel compiled or timed.",
     "vit.kiln --from tuned.onnx --data calibration/ -o tuned.kiln", 1, "The engine to write.", refit, print_lowering},
    {"inspect", "MODEL", "Show what is in a model, and what will run.", "vit.kiln", 1, NULL, inspect, print_inspection},
    {"knobs", "", "List the knobs of --route, as JSON.", "", 0, NULL, knobs, print_json},
    {"doctor", "", "Say what this machine has and lacks.", "", 0, NULL, doctor, print_machine},
};

const Command *command_at(int index)
{
    return index < (int)(sizeof commands / sizeof *commands) ? &commands[index] : NULL;
}
