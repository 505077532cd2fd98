/* The table of precisions, and the choice among them. */
#include <string.h>

#include "fields.h"
#include "print.h"
#include "print_parts.h"

static const char *const METRICS[] = {"nrmse", "rel", "kl", "mismatch", "rowcos", "ripple"};
enum { METRIC_COUNT = sizeof METRICS / sizeof *METRICS };

static bool was_skipped(const json_t *row)
{
    return !strcmp(text(row, "outcome"), "skipped");
}

static bool any_has_error(const json_t *rows, const char *metric)
{
    const json_t *row;
    EACH(row, rows)
        if (json_object_get(json_object_get(row, "errors"), metric))
            return true;
    return false;
}

static void print_row(const json_t *report, const json_t *row)
{
    const json_t *rows = json_object_get(report, "precisions"), *errors = json_object_get(row, "errors");
    const double megabytes = number(json_object_get(row, "memory"), "total") / 1e6;
    printf("%c %-12s %12.4g %10.*f", is_true(row, "chosen") ? '*' : ' ', text(row, "name"), number(row, "milliseconds"),
           megabytes < 1 ? 3 : 1, megabytes);
    for (int i = 0; i < METRIC_COUNT; i++) {
        if (json_object_get(errors, METRICS[i]))
            printf(" %9.2g", number(errors, METRICS[i]));
        else if (any_has_error(rows, METRICS[i]))
            printf(" %9s", "-");
    }
    if (json_object_get(report, "reference_score"))
        printf(" %9.5g", number(row, "score"));
    const bool has_passed = !strcmp(text(row, "outcome"), "passed");
    fputs(has_passed ? "  passed" : "  MISSED", stdout);
    const size_t widened = json_array_size(json_object_get(row, "widened"));
    if (widened)
        printf(", with %zu node(s) widened", widened);
    if (has_passed && *text(row, "why_not_independent"))
        fputs(", but not independent", stdout);
    fputs("\n", stdout);
}

static void print_table(const json_t *report)
{
    const json_t *rows = json_object_get(report, "precisions"), *row;
    printf("  %-12s %12s %10s", "Precision", is_true(report, "is_estimate") ? "Estimated ms" : "ms", "Memory, MB");
    for (int i = 0; i < METRIC_COUNT; i++)
        if (any_has_error(rows, METRICS[i]))
            printf(" %9s", METRICS[i]);
    if (json_object_get(report, "reference_score"))
        printf(" %9s", "Score");
    puts("  Check");
    EACH(row, rows)
        if (!was_skipped(row))
            print_row(report, row);
}

static void print_notes(const json_t *report)
{
    const json_t *samples = json_object_get(report, "samples"), *row;
    EACH(row, json_object_get(report, "precisions")) {
        if (!strcmp(text(row, "outcome"), "passed"))
            continue;
        printf("%s, %s: ", text(row, "name"), text(row, "outcome"));
        print_name(text(row, "summary"), 0);
        fputs("\n", stdout);
    }
    if (!strcmp(text(samples, "from"), "held out"))
        printf("The errors are on %.0f held-out sample(s).", number(samples, "count"));
    else
        printf("The errors are on the %.0f sample(s) of --%s.", number(samples, "count"), text(samples, "from"));
    if (json_object_get(report, "reference_score"))
        printf(" The reference scores %.5g.", number(report, "reference_score"));
    fputs("\n", stdout);
    if (is_true(report, "is_estimate"))
        printf("The times are estimates for the %s. Nothing ran on a GPU.\n", text(report, "estimated_for"));
    if (!strcmp(text(report, "limits"), "none"))
        puts("No limit was set on the error, so the choice goes by speed alone.");
    if (!strcmp(text(report, "limits"), "default"))
        puts("Each precision has its default limits, which are looser for fewer bits. --score or --max-error holds all "
             "to one.");
}

void print_choice(json_t *report)
{
    print_table(report);
    fputs("\n", stdout);
    print_notes(report);
    if (!*text(report, "choice"))
        return;
    printf("\nShip %s. To build it:\n  ", text(report, "choice"));
    print_name(text(report, "command"), 0);
    fputs("\n", stdout);
}
