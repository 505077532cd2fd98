#include "tune/routes.h"

#include <string.h>

static const char SPACES[] = " \t\r\n";

/* ---- Reading ---- */

static char *trimmed(char *text)
{
    text += strspn(text, SPACES);
    char *end = text + strlen(text);
    while (end > text && strchr(SPACES, end[-1]))
        *--end = '\0';
    return text;
}

static Status parse_term(char *token, Term *term, Error *err)
{
    char *values = strchr(token, '=');
    if (!values)
        return fail(err, KILN_BAD_USAGE, "it is not of the form -knob=value or -knob=[a|b]");
    TRY(knob_find(token, values++ - token, &term->knob, err));
    const size_t length = strlen(values);
    if ((term->varies = strpbrk(values, "[]") != NULL)) {
        if (*values++ != '[' || strcspn(values, "[]") != length - 2 || values[length - 2] != ']')
            return fail(err, KILN_BAD_USAGE, "a list is [a|b], with nothing around its brackets");
        values[length - 2] = '\0';
    }
    for (char *value; (value = strsep(&values, term->varies ? "|" : ""));) {
        Route route = {0};
        value = trimmed(value);
        TRY(route_choose(&route, term->knob, value, strlen(value), err));
        if (memchr(term->values, route.choice[term->knob], term->count))
            return fail(err, KILN_BAD_USAGE, "it lists \"%s\" twice", value);
        term->values[term->count++] = route.choice[term->knob];
    }
    return KILN_OK;
}

/* Spaces inside brackets do not end a token. */
static size_t token_length(const char *text)
{
    size_t length = 0;
    for (bool is_inside = false; text[length]; length++) {
        if (!is_inside && strchr(SPACES, text[length]))
            break;
        is_inside = text[length] == '[' || (is_inside && text[length] != ']');
    }
    return length;
}

Status expression_parse(Arena *arena, const char *text, Expression *expression, Error *err)
{
    *expression = (Expression){0};
    for (size_t length; *(text += strspn(text, SPACES)); text += length) {
        Term term = {0};
        length = token_length(text);
        TRY(add_context(err, parse_term(arena_format(arena, "%.*s", (int)length, text), &term, err), "\"%.*s\"",
                        (int)length, text));
        for (int i = 0; i < expression->count; i++)
            if (expression->items[i].knob == term.knob)
                return fail(err, KILN_BAD_USAGE, "the knob -%s is named twice", knob_info(term.knob)->name);
        PUSH(arena, *expression, term);
    }
    return expression->count ? KILN_OK : fail(err, KILN_BAD_USAGE, "the expression is empty");
}

/* ---- Writing ---- */

const char *expression_text(Arena *arena, const Expression *expression)
{
    Text text = text_create(arena);
    for (const Term *term = expression->items; term < expression->items + expression->count; term++) {
        const KnobInfo *info = knob_info(term->knob);
        text_format(&text, "%s-%s=%s", text.length ? " " : "", info->name, term->varies ? "[" : "");
        for (int i = 0; i < term->count; i++)
            text_format(&text, "%s%s", i ? "|" : "", info->values[term->values[i]]);
        text_format(&text, "%s", term->varies ? "]" : "");
    }
    return text.chars;
}

const char *expression_route_text(Arena *arena, const Expression *expression, const Route *route)
{
    Text text = text_create(arena);
    for (const Term *term = expression->items; term < expression->items + expression->count; term++)
        text_format(&text, "%s-%s=%s", text.length ? " " : "", knob_info(term->knob)->name,
                    route_value(route, term->knob));
    const char *pins = pins_text(arena, route);
    text_format(&text, "%s", pins + (*pins && !text.length));
    return text.chars;
}

/* ---- Searches ---- */

Route default_route(const Expression *expression, Route base)
{
    for (const Term *term = expression->items; term < expression->items + expression->count; term++)
        base.choice[term->knob] = term->varies ? 0 : term->values[0];
    return base;
}

Routes one_at_a_time(Arena *arena, const Expression *expression, Route base)
{
    Routes routes = {0};
    PUSH(arena, routes, default_route(expression, base));
    for (int at = expression->count - 1; at >= 0; at--) {
        const Term *term = &expression->items[at];
        if (!term->varies)
            continue;
        for (int i = 0; i < term->count; i++) {
            Route route = routes.items[0];
            if ((route.choice[term->knob] = term->values[i]))
                PUSH(arena, routes, route);
        }
    }
    return routes;
}

Status all_combinations(Arena *arena, const Expression *expression, const bool *is_chosen, Route base, Routes *routes,
                        Error *err)
{
    enum { MOST_ROUTES = 100000 };
    int64_t count = 1;
    for (int at = 0; at < expression->count; at++)
        if ((count *= !is_chosen || is_chosen[at] ? expression->items[at].count : 1) > MOST_ROUTES)
            return fail(err, KILN_BAD_USAGE, "the search has over %d routes; vary fewer knobs, or use --search fast",
                        MOST_ROUTES);
    *routes = (Routes){0};
    for (int64_t number = 0; number < count; number++) {
        Route route = default_route(expression, base);
        for (int64_t at = expression->count - 1, rest = number; at >= 0; at--) {
            const Term *term = &expression->items[at];
            if (is_chosen && !is_chosen[at])
                continue;
            route.choice[term->knob] = term->values[rest % term->count];
            rest /= term->count;
        }
        PUSH(arena, *routes, route);
    }
    return KILN_OK;
}
