#include "plan/family.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/format.h"

Tactic *find_tactic(const Tactics *tactics, const Tactic *like)
{
    for (Tactic *known = tactics->items; known < tactics->items + tactics->count; known++)
        if (known->family == like->family && !strcmp(known->name, like->name))
            return known;
    return NULL;
}

bool tactic_is_wanted(const Tactics *tactics, int setting)
{
    const Tactics *wanted = tactics->wanted;
    if (!wanted)
        return true;
    for (const Tactic *tactic = wanted->items; tactic < wanted->items + wanted->count; tactic++)
        if (tactic->family == tactics->offering && tactic->setting == setting)
            return true;
    return false;
}

Tactic *add_tactic(Tactics *tactics, int setting, double microseconds, const char *name, ...)
{
    Tactic tactic = {tactics->offering, .microseconds = microseconds, .setting = setting};
    va_list arguments;
    va_start(arguments, name);
    const size_t length = format_into(tactic.name, sizeof tactic.name, name, arguments);
    va_end(arguments);
    if (length >= sizeof tactic.name) { /* it is cut short */
        va_start(arguments, name);
        vsnprintf(tactic.name, sizeof tactic.name, name, arguments);
        va_end(arguments);
    }
    Tactic *known = find_tactic(tactics, &tactic);
    if (known)
        return known;
    PUSH(tactics->arena, *tactics, tactic);
    return &tactics->items[tactics->count - 1];
}

bool family_is_fallback(const Family *family)
{
    return !strncmp(family->name, "plain", strlen("plain"));
}

double product_rate(const Kernel *kernel, const Route *route, const Rates *rates)
{
    const DType type = kernel->operands[0].type;
    return type == KILN_I8                                        ? rates->int8
           : type == KILN_E4M3                                    ? rates->fp8
           : type == KILN_F16 || type == KILN_BF16                ? rates->fp16
           : type == KILN_F32 && route_is(route, KNOB_TF32, "on") ? rates->tf32
                                                                  : rates->fp32;
}
