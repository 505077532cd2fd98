/* Settings for jobs and engines. They have the names and the values of the command's options, less the dashes. */
#ifndef KILN_OPTIONS_H
#define KILN_OPTIONS_H

#include "kiln/types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Calls only read it, and keep no reference to it. Null stands for the defaults. */
typedef struct kiln_options kiln_options;

KILN_API kiln_status kiln_options_create(kiln_options **options, kiln_error *err);
KILN_API void kiln_options_destroy(kiln_options *options);

/* For example ("precision", "fp8"). A switch takes "true" or "false". "route" and the repeatable options add to what
 * was set before; the others replace it. A wrong name or value fails with KILN_BAD_USAGE, and changes nothing. */
KILN_API kiln_status kiln_options_set(kiln_options *options, const char *name, const char *value, kiln_error *err);

/* The callbacks must stay valid for as long as any engine that was loaded with them. */
KILN_API void kiln_options_set_reporter(kiln_options *options, const kiln_reporter *reporter);

/* The library owns these, and may add fields at the end. */
typedef struct kiln_option_info {
    const char *name;
    const char *value; /* a placeholder, such as "PATH" or "fp16|bf16"; null for a switch */
    const char *group; /* a heading for help */
    const char *jobs;  /* that take notice of it, with spaces between, such as "build quantize" */
    const char *help;
} kiln_option_info;

/* Lists every option, from index 0. Null past the last. */
KILN_API const kiln_option_info *kiln_option_at(int index);

#ifdef __cplusplus
}
#endif
#endif
