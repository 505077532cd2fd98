/* The reports of the jobs that lower, tune or compare a model. */
#include <stdint.h>
#include <string.h>

#include "fields.h"
#include "print.h"
#include "print_parts.h"

static void print_bad_scales(const json_t *scales, const char *label)
{
    enum { MOST_SHOWN = 8 };
    const json_t *scale;
    if (json_array_size(scales))
        printf("%s%zu scale(s) that do not suit this data, from the input on:\n", label, json_array_size(scales));
    EACH(scale, scales) {
        if (scale_at == MOST_SHOWN)
            break;
        fputs("  ", stdout);
        print_name(text(scale, "tensor"), 24);
        const bool clips = !strcmp(text(scale, "fault"), "clips");
        printf(" %.3g to %.3g %s %.1f%% of %s\n", number(scale, "lowest"), number(scale, "highest"),
               clips ? "clips" : "is used for only", 100 * number(scale, clips ? "clipped" : "used"),
               clips ? "the values" : "its range");
    }
}

void print_refusals(const json_t *refusals)
{
    const json_t *refusal, *other;
    json_t *shown = json_object();
    EACH(refusal, refusals) {
        if (json_object_get(shown, text(refusal, "rule")))
            continue;
        json_t *nodes = json_array();
        json_object_set_new(shown, text(refusal, "rule"), nodes);
        EACH(other, refusals)
            if (!strcmp(text(other, "rule"), text(refusal, "rule")))
                json_array_append(nodes, json_object_get(other, "node"));
        printf("TensorRT's rule %s is broken: %s\n", text(refusal, "rule"), text(refusal, "problem"));
        if (*text(refusal, "message"))
            printf("  It would say: %s\n", text(refusal, "message"));
        printf("  Fix: %s\n  Nodes: ", text(refusal, "fix"));
        print_nodes(nodes, SIZE_MAX);
    }
    if (refusals && !json_array_size(refusals))
        puts("None of TensorRT's rules for quantized models is broken.");
    json_decref(shown);
}

static void print_layers(const json_t *report)
{
    const json_t *fault = json_object_get(report, "first_fault"), *suspects = json_object_get(report, "suspects"),
                 *suspect;
    if (!json_object_get(report, "layers"))
        return;
    printf("Compared %zu tensors. ", json_array_size(json_object_get(report, "layers")));
    if (!json_is_object(fault)) {
        puts("None differs.");
        return;
    }
    fputs("The error starts at ", stdout);
    print_name(text(fault, *text(fault, "node") ? "node" : "tensor"), 0);
    fputs(" (", stdout);
    print_name(text(fault, "operator"), 0);
    printf("), by %s: rel goes from %.3g to %.3g.\n", text(fault, "cause"), number(fault, "rel_before"),
           number(fault, "rel"));
    printf("%6s %14s  %-9s Nodes\n", "Cost", "rel if widened", "Cause");
    EACH(suspect, suspects) {
        printf("%5.0f%% %14.3g  %-9s ", 100 * number(suspect, "cost"), number(suspect, "rel_if_widened"),
               text(suspect, "cause"));
        if (*text(suspect, "rule")) {
            fputs("Should be FP32, since ", stdout);
            print_name(text(suspect, "rule"), 0);
            fputs(": ", stdout);
        }
        print_nodes(json_object_get(suspect, "nodes"), 3);
    }
}

static const char *const METRICS[] = {"nrmse", "rel", "l0", "l1", "l2", "linf", "cos", "top1"};
enum { METRIC_COLUMNS = sizeof METRICS / sizeof *METRICS };

/* An engine of an earlier release has no nrmse. */
static void print_metrics(const char *label, const json_t *measured)
{
    fputs("\n", stdout);
    print_name(label, 24);
    for (int i = 0; i < METRIC_COLUMNS; i++) {
        if (json_object_get(measured, METRICS[i]))
            printf(" %9.3g", number(measured, METRICS[i]));
        else
            printf(" %9s", "-");
    }
}

static void print_output(const json_t *output)
{
    const json_t *replayed = json_object_get(output, "replayed"), *judged = replayed ? replayed : output, *sample;
    const char *kind = text(output, "kind");
    print_metrics(text(output, "name"), output);
    if (*text(output, "choice"))
        printf("  %s a choice", text(output, "choice"));
    if (!strcmp(kind, "labels") && isfinite(number(output, "mismatch")))
        printf("\n  %.1f%% of the labels agree by position", 100 * (1 - number(output, "mismatch")));
    if (isfinite(number(output, "agreement")))
        printf(", %.1f%% agree in any order", 100 * number(output, "agreement"));
    if (replayed)
        print_metrics("  with choices replayed", replayed);
    if (!strcmp(kind, "scores"))
        printf("\n  Top-1 agrees in %.1f%% of the rows, near ties aside; KL is %.3g",
               100 * (1 - number(judged, "mismatch")), number(judged, "kl"));
    if (json_object_get(judged, "rowcos"))
        printf("\n  The rows' mean cosine is %.6f", 1 - number(judged, "rowcos"));
    EACH(sample, json_object_get(judged, "worst_samples")) {
        fputs(sample_at ? ", " : "\n  Worst samples: ", stdout);
        print_name(text(sample, "file"), 0);
        if (json_object_get(sample, "row"))
            printf(" row %.0f", number(sample, "row"));
        printf(" (%.3g)", number(sample, "nrmse"));
    }
}

static void print_outcome(const json_t *check)
{
    if (!strcmp(text(check, "outcome"), "not checked")) {
        fputs("\nAccuracy not checked, since there is no --data. On random inputs, ", stdout);
        return;
    }
    printf("\nCheck %s on ", is_true(check, "passed") ? "passed" : "MISSED");
    if (is_true(check, "independent") && json_object_get(check, "held_out_samples"))
        printf("%.0f held-out sample(s)", number(check, "held_out_samples"));
    else
        printf("%.0f batch(es)", number(check, "batches"));
    if (!is_true(check, "verified"))
        fputs(" of random inputs", stdout);
    if (is_true(check, "passed") && *text(check, "why_not_independent"))
        fputs(", but is not independent", stdout);
    fputs(": ", stdout);
}

void print_comparison(json_t *report)
{
    const json_t *check = json_object_get(report, "check"), *output;
    print_bad_scales(json_object_get(report, "replaced_bad_scales"), "The model given had ");
    print_bad_scales(json_object_get(report, "bad_scales"), "The model has ");
    print_layers(report);
    printf("%-24s", "Output");
    for (int i = 0; i < METRIC_COLUMNS; i++)
        printf(" %9s", METRICS[i]);
    EACH(output, json_object_get(check, "outputs"))
        print_output(output);
    print_outcome(check);
    print_name(text(check, "summary"), 0);
    fputs("\n", stdout);
}

static void print_reasons(const char *label, json_t *reasons)
{
    for (void *at = json_object_iter(reasons); at; at = json_object_iter_next(reasons, at)) {
        printf("%s, since ", label);
        print_name(json_object_iter_key(at), 0);
        fputs(": ", stdout);
        print_nodes(json_object_iter_value(at), 4);
    }
}

static void print_mixes(const json_t *mixes)
{
    const json_t *mix;
    if (mixes)
        printf("%-24s %12s %12s %9s\n", "Mix", "8-bit layers",
               is_true(json_array_get(mixes, 0), "is_estimate") ? "Estimated ms" : "ms", "rel");
    EACH(mix, mixes)
        printf("%-24s %12.0f %12.3f %9.3g  %s\n", text(mix, "mix"), number(mix, "quantized_layers"),
               number(mix, "milliseconds"), number(mix, "rel"),
               is_true(mix, "chosen")   ? "chosen"
               : is_true(mix, "passed") ? "passed"
                                        : "missed");
}

void print_precision(const json_t *report)
{
    json_t *types = json_object_get(report, "product_types");
    print_mixes(json_object_get(report, "mixes"));
    if (*text(report, "rest") && strcmp(text(report, "precision"), "auto") != 0) {
        printf("Precision: %s for %.0f of %.0f products, and %s for the rest\n", text(report, "precision"),
               number(report, "quantized_products"), number(report, "products"), text(report, "rest"));
    } else if (*text(report, "precision")) {
        printf("Precision: %s", text(report, "precision"));
        for (void *at = json_object_iter(types); at; at = json_object_iter_next(types, at))
            printf(", %lld product(s) in %s", json_integer_value(json_object_iter_value(at)), json_object_iter_key(at));
        fputs("\n", stdout);
    }
    const json_t *weights = json_object_get(report, "weights");
    if (*text(weights, "type"))
        printf("Weights: %s in %.0f layer(s)\n", text(weights, "type"), number(weights, "layers"));
    print_reasons("Left in float", json_object_get(report, "left_in_float"));
    print_reasons("Kept in FP32", json_object_get(report, "kept_in_fp32"));
    if (json_array_size(json_object_get(report, "widened"))) {
        fputs("Widened to meet the limit: ", stdout);
        print_nodes(json_object_get(report, "widened"), 24);
    }
}

void print_lowering(json_t *report)
{
    print_precision(report);
    print_comparison(report);
    print_refusals(json_object_get(report, "tensorrt"));
    if (json_object_get(report, "latency_ms"))
        printf("Median latency: %.3f ms\n", number(json_object_get(report, "latency_ms"), "median"));
    if (*text(report, "recipe"))
        printf("Wrote the recipe %s\n", text(report, "recipe"));
    if (*text(report, "output"))
        printf("Wrote %s%s%s\n", text(report, "output"), *text(report, "target") ? " for " : "",
               text(report, "target"));
}

void print_tuning(json_t *report)
{
    const json_t *trials = json_object_get(report, "trials"), *item, *usual = NULL;
    EACH(item, json_object_get(report, "routes"))
        printf("[%zu]:%s\n", item_at, json_string_value(item));
    EACH(item, json_object_get(report, "sites")) {
        printf("%s%4.0f%%  %-36s ", item_at ? "" : "Sites, by their share of the estimated time:\n",
               100 * number(item, "share"), text(item, "setting"));
        print_name(text(item, "node"), 0);
        fputs("\n", stdout);
    }
    EACH(item, trials)
        usual = strcmp(text(item, "build_route"), text(report, "default_build_route")) ? usual : item;
    if (trials)
        printf("%5s %10s %10s %9s  Route\n", "Trial", "ms", "Final ms", "Speed-up");
    EACH(item, trials) {
        const char *key =
            isfinite(number(item, "final_time")) && isfinite(number(usual, "final_time")) ? "final_time" : "gpu_time";
        const double columns[] = {number(item, "gpu_time"), number(item, "final_time"),
                                  isfinite(number(item, key)) ? number(usual, key) / number(item, key) : INFINITY};
        printf("%5zu", item_at);
        for (int i = 0; i < 3; i++)
            isfinite(columns[i]) ? printf(" %*.4g", i < 2 ? 10 : 9, columns[i]) : printf(" %*s", i < 2 ? 10 : 9, "-");
        printf("  %s%s%s", text(item, "build_route"), item == usual ? " (default)" : "",
               is_true(item, "crash")         ? ": crashed: "
               : *text(item, "error_message") ? ": "
                                              : "");
        print_name(text(item, "error_message"), 0);
        fputs("\n", stdout);
    }
    if (json_is_string(json_object_get(report, "route")))
        printf("Pin the winner with: kiln build --route \"%s\"\n", text(report, "route"));
    if (json_object_get(report, "check"))
        print_lowering(report);
}
