/* Reports for people, on standard output. */
#pragma once

#include <jansson.h>

void print_json(json_t *report);
void print_lowering(json_t *report);
void print_choice(json_t *report);
void print_tuning(json_t *report);
void print_run(json_t *report);
void print_bench(json_t *report);
void print_comparison(json_t *report);
void print_inspection(json_t *report);
void print_machine(json_t *report);

/* Parts of a lowering's report, which an inspection shows too. */
void print_precision(const json_t *report);
/* Each of TensorRT's rules once, with the nodes that break it. */
void print_refusals(const json_t *refusals);
