#include "diagnose/page.h"

#include <string.h>

__asm__(".pushsection .rodata\nreport_template: .incbin \"" REPORT_TEMPLATE "\"\n.byte 0\n.popsection");
extern const char report_template[] __attribute__((visibility("hidden")));

/* With no "<" in the data, no name can end the element that holds it. The page's script writes names only as text. */
const char *report_page(Arena *arena, const json_t *report)
{
    static const char gap[] = "@REPORT@";
    const char *middle = strstr(report_template, gap);
    Text page = text_create(arena);
    text_append(&page, report_template, middle - report_template);
    for (const char *at = json_text(arena, report, JSON_COMPACT | JSON_REAL_PRECISION(5)); *at; at++)
        text_append(&page, *at == '<' ? "\\u003c" : at, *at == '<' ? 6 : 1);
    text_format(&page, "%s", middle + strlen(gap));
    return page.chars;
}
