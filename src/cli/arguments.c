#include "arguments.h"

#include <stdio.h>
#include <string.h>

#include "fields.h"

#define wrong_usage(err, ...) fail(err, KILN_BAD_USAGE, __VA_ARGS__)

typedef enum OwnOption { OUTPUT, JSON, QUIET, LOG_LEVEL, HELP, VERSION, OWN_OPTION_COUNT } OwnOption;

/* With no jobs named, every command takes it. */
static const kiln_option_info own_options[OWN_OPTION_COUNT] = {
    [OUTPUT] = {"output", "PATH", "Output", NULL, NULL},
    [JSON] = {"json", NULL, "Output", NULL, "Print the result as one JSON object."},
    [QUIET] = {"quiet", NULL, "Output", NULL, "Print the result and errors, and nothing else."},
    [LOG_LEVEL] = {"log-level", "LEVEL", "Output", NULL, "error, warning, info (the default) or debug."},
    [HELP] = {"help", NULL, "Output", NULL, "Print this help."},
    [VERSION] = {"version", NULL, "Output", NULL, "Print kiln's version."},
};

static const char *const short_forms[OWN_OPTION_COUNT] = {[OUTPUT] = "-o", [QUIET] = "-q", [HELP] = "-h"};

/* A file or a command if there is no option; otherwise the option's value. */
typedef struct Argument {
    const kiln_option_info *option;
    const char *text;
} Argument;

typedef struct Cursor {
    char **next, **end;
    bool options_ended;
} Cursor;

const kiln_option_info *option_at(int index)
{
    int library_count = 0;
    while (kiln_option_at(library_count))
        library_count++;
    if (index < library_count)
        return kiln_option_at(index);
    return index - library_count < OWN_OPTION_COUNT ? &own_options[index - library_count] : NULL;
}

bool has_word(const char *words, const char *word)
{
    const size_t length = strlen(word);
    for (const char *at = strstr(words, word); at; at = strstr(at + 1, word))
        if ((at == words || at[-1] == ' ') && (at[length] == ' ' || !at[length]))
            return true;
    return false;
}

bool command_takes(const Command *command, const kiln_option_info *option)
{
    if (option == &own_options[OUTPUT])
        return command->output_help;
    return !option->jobs || has_word(option->jobs, command->name);
}

static const kiln_option_info *find_option(const char *word, size_t length)
{
    for (OwnOption own = 0; own < OWN_OPTION_COUNT; own++)
        if (short_forms[own] && !strcmp(word, short_forms[own]))
            return &own_options[own];
    if (word[1] != '-')
        return NULL;
    const kiln_option_info *option;
    for (int i = 0; (option = option_at(i)); i++)
        if (strlen(option->name) + 2 == length && !strncmp(word + 2, option->name, length - 2))
            return option;
    return NULL;
}

/* Leaves `argument` without text at the end of the line. */
static kiln_status next_argument(Cursor *cursor, Argument *argument, kiln_error *err)
{
    if (cursor->next < cursor->end && !cursor->options_ended && !strcmp(*cursor->next, "--")) {
        cursor->options_ended = true;
        cursor->next++;
    }
    const char *word = cursor->next < cursor->end ? *cursor->next++ : NULL;
    *argument = (Argument){NULL, word};
    if (!word || cursor->options_ended || word[0] != '-' || !word[1])
        return KILN_OK;
    const size_t length = strcspn(word, "=");
    argument->option = find_option(word, length);
    if (!argument->option)
        return wrong_usage(err, "there is no option %.*s", (int)length, word);
    if (word[length] && !argument->option->value)
        return wrong_usage(err, "--%s takes no value", argument->option->name);
    if (word[length])
        argument->text = word + length + 1;
    else if (!argument->option->value)
        argument->text = "true";
    else if (cursor->next < cursor->end)
        argument->text = *cursor->next++;
    else
        return wrong_usage(err, "%s needs a value: %s", word, argument->option->value);
    return KILN_OK;
}

static kiln_status find_command(Cursor cursor, Request *request, kiln_error *err)
{
    Argument argument;
    do {
        if (next_argument(&cursor, &argument, err))
            return KILN_BAD_USAGE;
        if (!argument.option && argument.text && !strcmp(argument.text, "help"))
            argument.option = &own_options[HELP];
    } while (argument.option);
    if (!argument.text)
        return KILN_OK;
    for (int i = 0; (request->command = command_at(i)); i++)
        if (!strcmp(request->command->name, argument.text))
            return KILN_OK;
    return wrong_usage(err, "there is no command \"%s\"", argument.text);
}

static kiln_status set_log_level(Request *request, const char *name, kiln_error *err)
{
    const char *const names[] = {"error", "warning", "info", "debug"};
    for (request->log_level = KILN_LOG_ERROR; request->log_level <= KILN_LOG_DEBUG; request->log_level++)
        if (!strcmp(name, names[request->log_level]))
            return KILN_OK;
    return wrong_usage(err, "--log-level cannot be \"%s\"; it takes one of: error, warning, info, debug", name);
}

static kiln_status apply_option(Request *request, const Argument *argument, kiln_error *err)
{
    const kiln_option_info *option = argument->option;
    if (request->command && !command_takes(request->command, option))
        return wrong_usage(err, "%s does not take --%s", request->command->name, option->name);
    if (option->jobs)
        return kiln_options_set(request->options, option->name, argument->text, err);
    if (option == &own_options[LOG_LEVEL])
        return set_log_level(request, argument->text, err);
    if (option == &own_options[OUTPUT])
        request->output = argument->text;
    if (option == &own_options[QUIET])
        request->log_level = KILN_LOG_ERROR;
    request->wants_json |= option == &own_options[JSON];
    request->wants_help |= option == &own_options[HELP];
    request->wants_version |= option == &own_options[VERSION];
    return KILN_OK;
}

static kiln_status add_file(Request *request, const char *path, kiln_error *err)
{
    if (request->file_count == request->command->file_count)
        return wrong_usage(err, "\"%s\" is one argument too many for %s", path, request->command->name);
    request->files[request->file_count++] = path;
    return KILN_OK;
}

static kiln_status check_complete(const Request *request, kiln_error *err)
{
    const Command *command = request->command;
    if (request->wants_help || request->wants_version || !command || command->may_lack_files)
        return KILN_OK;
    if (request->file_count < command->file_count)
        return wrong_usage(err, "a file is missing: kiln %s %s", command->name, command->usage);
    if (command->output_help && (!request->output || !*request->output))
        return wrong_usage(err, "-o is missing: kiln %s %s", command->name, command->usage);
    return KILN_OK;
}

kiln_status parse_arguments(int argc, char **argv, Request *request, kiln_error *err)
{
    Cursor cursor = {argv + 1, argv + argc};
    TRY(find_command(cursor, request, err));
    bool passed_command = false;
    while (true) {
        Argument argument;
        TRY(next_argument(&cursor, &argument, err));
        if (!argument.text)
            return check_complete(request, err);
        if (argument.option)
            TRY(apply_option(request, &argument, err));
        else if (passed_command)
            TRY(add_file(request, argument.text, err));
        else if (!strcmp(argument.text, "help"))
            request->wants_help = true;
        else
            passed_command = true;
    }
}
