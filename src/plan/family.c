#include "plan/family.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

Tactic *add_tactic(Tactics *tactics, int setting, double microseconds, const char *name, ...)
{
    Tactic tactic = {tactics->offering, .microseconds = microseconds, .setting = setting};
    va_list arguments;
    va_start(arguments, name);
    vsnprintf(tactic.name, sizeof tactic.name, name, arguments);
    va_end(arguments);
    for (Tactic *known = tactics->items; known < tactics->items + tactics->count; known++)
        if (known->family == tactic.family && !strcmp(known->name, tactic.name))
            return known;
    PUSH(tactics->arena, *tactics, tactic);
    return &tactics->items[tactics->count - 1];
}

bool family_is_fallback(const Family *family)
{
    return !strncmp(family->name, "plain", strlen("plain"));
}
