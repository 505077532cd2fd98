#include "print.h"

#include <math.h>
#include <string.h>

#include "console.h"

#define EACH(item, list) for (size_t item##_at = 0; ((item) = json_array_get(list, item##_at)); item##_at++)

static const char *text(const json_t *object, const char *key)
{
    const char *value = json_string_value(json_object_get(object, key));
    return value ? value : "";
}

/* Reports have null for what is not finite. */
static double number(const json_t *object, const char *key)
{
    return json_is_number(json_object_get(object, key)) ? json_number_value(json_object_get(object, key)) : INFINITY;
}

static bool is_true(const json_t *object, const char *key)
{
    return json_is_true(json_object_get(object, key));
}

static void print_name(const char *name, int width)
{
    print_safely(stdout, name);
    printf("%*s", width > (int)strlen(name) ? width - (int)strlen(name) : 0, "");
}

static void print_shape(const json_t *shape)
{
    const json_t *extent;
    fputs(json_is_array(shape) ? "[" : "[...", stdout);
    EACH(extent, shape) {
        fputs(extent_at ? ", " : "", stdout);
        if (json_is_string(extent))
            print_name(json_string_value(extent), 0);
        else
            printf("%lld", json_integer_value(extent));
    }
    fputs("]", stdout);
}

static void print_shapes(const char *label, json_t *shapes)
{
    fputs(label, stdout);
    for (void *at = json_object_iter(shapes); at; at = json_object_iter_next(shapes, at)) {
        fputs(" ", stdout);
        print_name(json_object_iter_key(at), 0);
        print_shape(json_object_iter_value(at));
    }
    fputs("\n", stdout);
}

/* A long list is cut to its ends. */
static void print_nodes(const json_t *nodes, size_t most)
{
    const json_t *node;
    const size_t count = json_array_size(nodes);
    EACH(node, nodes) {
        if (count > most && node_at == most - 1)
            printf(", (%zu more)", count - most);
        if (count <= most || node_at < most - 1 || node_at == count - 1) {
            fputs(node_at ? ", " : "", stdout);
            print_name(json_string_value(node), 0);
        }
    }
    fputs("\n", stdout);
}

void print_json(json_t *report)
{
    json_dumpf(report, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(10));
    fputs("\n", stdout);
}

/* ---- Accuracy ---- */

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

/* Each rule once, with the nodes that break it. */
static void print_refusals(const json_t *refusals)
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

void print_comparison(json_t *report)
{
    static const char *const metrics[] = {"rel", "l0", "l1", "l2", "linf", "cos", "top1"};
    enum { METRICS = sizeof metrics / sizeof *metrics };
    const json_t *check = json_object_get(report, "check"), *output;
    print_bad_scales(json_object_get(report, "replaced_bad_scales"), "The model given had ");
    print_bad_scales(json_object_get(report, "bad_scales"), "The model has ");
    printf("%-24s", "Output");
    for (int i = 0; i < METRICS; i++)
        printf(" %9s", metrics[i]);
    EACH(output, json_object_get(check, "outputs")) {
        fputs("\n", stdout);
        print_name(text(output, "name"), 24);
        for (int i = 0; i < METRICS; i++)
            printf(" %9.3g", number(output, metrics[i]));
        if (*text(output, "choice"))
            printf("  %s a choice", text(output, "choice"));
        if (isfinite(number(output, "agreement")))
            printf(", %.1f%% of which agrees", 100 * number(output, "agreement"));
    }
    printf("\nCheck %s on %.0f batch(es)%s: ", is_true(check, "passed") ? "passed" : "MISSED", number(check, "batches"),
           is_true(check, "verified") ? "" : " of random inputs, so unverified");
    print_name(text(check, "summary"), 0);
    fputs("\n", stdout);
}

static void print_precision(const json_t *report)
{
    if (*text(report, "rest"))
        printf("Precision: %s for %.0f of %.0f products, and %s for the rest\n", text(report, "precision"),
               number(report, "quantized_products"), number(report, "products"), text(report, "rest"));
    else if (*text(report, "precision"))
        printf("Precision: %s\n", text(report, "precision"));
    json_t *reasons = json_object_get(report, "left_in_float");
    for (void *at = json_object_iter(reasons); at; at = json_object_iter_next(reasons, at)) {
        printf("Left in float, since %s: ", json_object_iter_key(at));
        print_nodes(json_object_iter_value(at), 4);
    }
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
    if (*text(report, "output"))
        printf("Wrote %s%s%s\n", text(report, "output"), *text(report, "target") ? " for " : "",
               text(report, "target"));
}

void print_run(json_t *report)
{
    fputs("Wrote ", stdout);
    print_nodes(json_object_get(report, "files"), 3);
}

/* ---- Timing ---- */

void print_bench(json_t *report)
{
    static const char *const columns[] = {"mean", "median", "min", "max", "p90", "p95", "p99"};
    static const char *const labels[] = {"With the graph", "Without it", "With transfers"};
    enum { COLUMNS = sizeof columns / sizeof *columns };
    const json_t *rows[] = {report, json_object_get(report, "without_graph"),
                            json_object_get(report, "with_transfers")},
                 *kernel;
    if (json_object_get(report, "profile"))
        printf("%10s %9s %9s %6s %8s  %-9s %-5s Nodes\n", "Total ms", "Mean ms", "Median ms", "Share", "TFLOP/s",
               "Kind", "Type");
    EACH(kernel, json_object_get(report, "profile")) {
        printf("%10.3f %9.4f %9.4f %5.1f%% %8.2f  %-9s %-5s ", number(kernel, "total_ms"), number(kernel, "mean_ms"),
               number(kernel, "median_ms"), 100 * number(kernel, "share"), number(kernel, "tflops"),
               text(kernel, "kind"), text(kernel, "precision"));
        print_nodes(json_object_get(kernel, "nodes"), 2);
    }
    print_shapes("Shapes:", json_object_get(report, "shapes"));
    printf("%-16s", "Latency in ms");
    for (int i = 0; i < COLUMNS; i++)
        printf(" %9s", columns[i]);
    printf(" %11s %6s\n", "samples/s", "runs");
    for (int row = 0; row < 3; row++) {
        printf("%-16s", labels[row]);
        for (int i = 0; i < COLUMNS; i++)
            printf(" %9.3f", number(json_object_get(rows[row], "latency_ms"), columns[i]));
        printf(" %11.1f %6.0f\n", number(json_object_get(rows[row], "throughput"), "samples_per_second"),
               number(rows[row], "runs"));
    }
}

/* ---- Contents ---- */

static void print_ports(const char *label, const json_t *ports)
{
    const json_t *port;
    EACH(port, ports) {
        fputs(label, stdout);
        print_name(text(port, "name"), 0);
        printf(": %s", text(port, "type"));
        print_shape(json_object_get(port, "shape"));
        fputs("\n", stdout);
    }
}

static void print_plan(json_t *report)
{
    const json_t *kernels = json_object_get(report, "kernels"), *item;
    print_shapes("\nPlanned for", json_object_get(report, "planned_shapes"));
    printf("%zu kernels for %s%s; %.4g GFLOP in products; %.4g MB of workspace\n", json_array_size(kernels),
           text(report, "target"), is_true(report, "depends_on_data") ? ", by a guess at what the data decides" : "",
           number(report, "flops") * 1e-9, number(report, "workspace_bytes") * 1e-6);
    EACH(item, kernels) {
        printf("  %-9s %-5s ", text(item, "kind"), text(item, "precision"));
        print_nodes(json_object_get(item, "nodes"), 3);
    }
    EACH(item, json_object_get(report, "attention")) {
        fputs("Attention at ", stdout);
        print_name(text(item, "node"), 0);
        printf(is_true(item, "fused") ? ": fused, in %s%s\n" : ": not fused, in %s, because %s\n",
               text(item, "precision"), text(item, "reason"));
    }
}

void print_inspection(json_t *report)
{
    printf("%s, opset %.0f, with %.0f parameters in %.4g MB\n",
           strcmp(text(report, "format"), "onnx") ? "An engine" : "An ONNX model", number(report, "opset"),
           number(report, "parameters"), number(report, "weight_bytes") * 1e-6);
    print_ports("Input  ", json_object_get(report, "inputs"));
    print_ports("Output ", json_object_get(report, "outputs"));
    json_t *operators = json_object_get(report, "operators");
    fputs("Operators:", stdout);
    for (void *at = json_object_iter(operators); at; at = json_object_iter_next(operators, at))
        printf(" %s (%lld)", json_object_iter_key(at), json_integer_value(json_object_iter_value(at)));
    fputs("\n", stdout);
    if (json_object_get(report, "check")) {
        print_shapes("Smallest:", json_object_get(json_object_get(report, "shapes"), "min"));
        print_shapes("Largest: ", json_object_get(json_object_get(report, "shapes"), "max"));
        fputs("Route: ", stdout);
        print_name(text(report, "route"), 0);
        fputs("\n", stdout);
        print_precision(report);
        print_comparison(report);
    }
    print_refusals(json_object_get(report, "tensorrt"));
    if (json_object_get(report, "kernels"))
        print_plan(report);
}
