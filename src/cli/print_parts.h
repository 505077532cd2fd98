/* What several reports print alike. */
#pragma once

#include <jansson.h>

/* A name from a model, made safe for a terminal, and padded to `width`. */
void print_name(const char *name, int width);
void print_shape(const json_t *shape);

/* These end the line. */
void print_shapes(const char *label, json_t *shapes);
/* A list of more than `most` is cut to its ends. */
void print_nodes(const json_t *nodes, size_t most);
void print_kernel(const json_t *kernel, int most_nodes);
