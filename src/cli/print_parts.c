#include "print_parts.h"

#include <string.h>

#include "console.h"
#include "fields.h"

void print_name(const char *name, int width)
{
    print_safely(stdout, name);
    printf("%*s", width > (int)strlen(name) ? width - (int)strlen(name) : 0, "");
}

void print_shape(const json_t *shape)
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

void print_shapes(const char *label, json_t *shapes)
{
    fputs(label, stdout);
    for (void *at = json_object_iter(shapes); at; at = json_object_iter_next(shapes, at)) {
        fputs(" ", stdout);
        print_name(json_object_iter_key(at), 0);
        print_shape(json_object_iter_value(at));
    }
    fputs("\n", stdout);
}

void print_nodes(const json_t *nodes, size_t most)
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

void print_kernel(const json_t *kernel, int most_nodes)
{
    const json_t *refusal = json_object_get(kernel, "refusal");
    char label[64];
    snprintf(label, sizeof label, "%s %s", text(kernel, "family"), text(kernel, "tactic"));
    printf("  %-9s %-5s %-30s ", text(kernel, "kind"), text(kernel, "precision"), label);
    print_nodes(json_object_get(kernel, "nodes"), most_nodes);
    if (json_is_object(refusal))
        printf("      not %s: %s\n", text(refusal, "family"), text(refusal, "reason"));
}
