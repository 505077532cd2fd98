/* The verbs of the command, and what one use of it asks for. */
#pragma once

#include <jansson.h>

#include "kiln/kiln.h"

enum { EXIT_DONE = 0, EXIT_FAILED = 1, EXIT_WRONG_USAGE = 2, EXIT_CHECK_MISSED = 3 };

enum { MAX_FILES = 2 };

typedef struct Request Request;

typedef struct Command {
    const char *name;
    const char *usage; /* what follows the name */
    const char *summary;
    const char *example;
    int file_count;
    const char *output_help; /* if set, the command needs -o */
    kiln_status (*call)(const Request *request, char **report, kiln_error *err);
    void (*print)(json_t *report);
    bool may_lack_files; /* the library then says what is missing */
} Command;

struct Request {
    const Command *command; /* null if none was named */
    const char *files[MAX_FILES];
    int file_count;
    const char *output;
    bool wants_help, wants_version, wants_json;
    kiln_log_level log_level;
    kiln_options *options;
};

/* Null past the last. */
const Command *command_at(int index);
