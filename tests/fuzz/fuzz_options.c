/* Text as a route expression, as a file of options, and as the value of each option that is no path. */
#include "harness.h"
#include "options/settings.h"

Status fuzz(Arena *arena, Bytes input, Error *err)
{
    const char *text = arena_format(arena, "%.*s", (int)input.size, (const char *)input.data);
    Expression expression = {0};
    if (!tolerate(expression_parse(arena, text, &expression, err), err)) {
        const Routes routes = one_at_a_time(arena, &expression, (Route){0});
        expression_route_text(arena, &expression, routes.items);
        if (expression_parse(arena, expression_text(arena, &expression), &(Expression){0}, err))
            return KILN_INTERNAL;
    }
    kiln_options *all = small_options(arena), *planned = small_options(arena);
    tolerate(kiln_options_set(all, "config", saved_as(arena, "config.json", input), err), err);
    for (int i = 0; kiln_option_at(i); i++)
        if (!option_names_a_file(kiln_option_at(i)))
            tolerate(kiln_options_set(all, kiln_option_at(i)->name, text, err), err);
    TRY(kiln_options_set(planned, *text == '-' ? "route" : "shapes", text, err));
    TRY(kiln_options_set(planned, "target", "sm_90a", err));
    return kiln_inspect(SMALL_MODEL, planned, NULL, err);
}
