#include "jobs/command_line.h"

#include <string.h>

static void add_word(Text *line, const char *word)
{
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,:/@%";
    if (*word && !word[strspn(word, plain)]) {
        text_format(line, " %s", word);
        return;
    }
    text_format(line, " '");
    for (; *word; word++) {
        if (*word == '\'')
            text_format(line, "'\\''");
        else
            text_append(line, word, 1);
    }
    text_format(line, "'");
}

/* It must not look like an option. */
static void add_path(Text *line, const char *path)
{
    add_word(line, *path == '-' ? arena_format(line->arena, "./%s", path) : path);
}

/* A switch that is off has no spelling. */
static void add_option(Text *line, const Assignment *given)
{
    if (!given->option->value && !strcmp(given->value, "false"))
        return;
    text_format(line, " --%s", given->option->name);
    if (given->option->value)
        add_word(line, given->value);
}

bool is_for_build(const kiln_option_info *option)
{
    return strstr(option->jobs, "choose") && strstr(option->jobs, "build") && strcmp(option->name, "report") != 0;
}

const char *build_command_line(const Job *job, json_t *own)
{
    Text line = text_create(job->arena);
    text_format(&line, "kiln build");
    add_path(&line, job->model);
    const char *name;
    json_t *value;
    json_object_foreach(own, name, value) {
        text_format(&line, " --%s %s", name, json_string_value(value));
    }
    for (int i = 0; i < job->settings.given.count; i++)
        if (is_for_build(job->settings.given.items[i].option))
            add_option(&line, &job->settings.given.items[i]);
    const char *file = basename(job->model), *dot = strrchr(file, '.');
    text_format(&line, " -o");
    add_path(&line, arena_format(job->arena, "%.*s.kiln", (int)(dot ? (size_t)(dot - file) : strlen(file)), file));
    return line.chars;
}

const char *job_command_line(const Job *job)
{
    Text line = text_create(job->arena);
    text_format(&line, "kiln %s", job->name);
    add_path(&line, job->model);
    if (job->reference)
        add_path(&line, job->reference);
    for (int i = 0; i < job->settings.given.count; i++)
        add_option(&line, &job->settings.given.items[i]);
    if (job->output) {
        text_format(&line, " -o");
        add_word(&line, job->output);
    }
    return line.chars;
}
