#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "arguments.h"
#include "console.h"
#include "help.h"
#include "print.h"
#include "trtexec.h"

static int exit_status(kiln_status status)
{
    switch (status) {
    case KILN_OK:
        return EXIT_DONE;
    case KILN_BAD_USAGE:
        return EXIT_WRONG_USAGE;
    case KILN_CHECK_MISSED:
        return EXIT_CHECK_MISSED;
    default:
        return EXIT_FAILED;
    }
}

static void print_report(const Request *request, const char *report)
{
    json_t *parsed = report ? json_loads(report, 0, NULL) : NULL;
    if (parsed)
        (request->wants_json ? print_json : request->command->print)(parsed);
    else
        console_log(&(Console){KILN_LOG_WARNING}, KILN_LOG_WARNING,
                    "the work is done, but there is no memory for its report");
    json_decref(parsed);
    fflush(stdout);
}

/* A model that is piped to another program must not have the report after it. */
static bool is_piped_out(const char *path)
{
    struct stat named, standard;
    return path && !stat(path, &named) && !fstat(STDOUT_FILENO, &standard) && !S_ISCHR(named.st_mode) &&
           named.st_dev == standard.st_dev && named.st_ino == standard.st_ino;
}

static kiln_status perform(const Request *request, kiln_error *err)
{
    Console console;
    const kiln_reporter reporter = console_open(&console, request->log_level);
    kiln_options_set_reporter(request->options, &reporter);
    char *report = NULL;
    const kiln_status status = request->command->call(request, &report, err);
    console_erase_bar(&console);
    if (is_piped_out(request->output))
        dup2(STDERR_FILENO, STDOUT_FILENO);
    if (report || !status)
        print_report(request, report);
    kiln_report_free(report);
    return status;
}

static int conclude(kiln_status status, const char *command, const kiln_error *err)
{
    if (status)
        console_log(&(Console){0}, KILN_LOG_ERROR, err->message);
    if (status == KILN_BAD_USAGE)
        fprintf(stderr, "See \"kiln %s%s--help\".\n", command, *command ? " " : "");
    return exit_status(status);
}

static int serve(int argc, char **argv, Request *request)
{
    kiln_error err;
    const int skipped = !strcmp(basename(*argv), "trtexec") ? 1 : argc > 1 && !strcmp(argv[1], "trtexec") ? 2 : 0;
    if (skipped)
        return conclude(trtexec(argc - skipped, argv + skipped, &err), "trtexec", &err);
    kiln_status status = kiln_options_create(&request->options, &err);
    if (!status)
        status = parse_arguments(argc, argv, request, &err);
    if (!status && request->wants_version) {
        printf("kiln %s\n", kiln_version());
    } else if (!status && (request->wants_help || !request->command)) {
        print_help(request->wants_help ? stdout : stderr, request->command);
        return request->wants_help ? EXIT_DONE : EXIT_WRONG_USAGE;
    } else if (!status) {
        status = perform(request, &err);
    }
    return conclude(status, request->command ? request->command->name : "", &err);
}

int main(int argc, char **argv)
{
    setvbuf(stderr, NULL, _IOLBF, 0);
    Request request = {.log_level = KILN_LOG_INFO};
    const int status = serve(argc, argv, &request);
    kiln_options_destroy(request.options);
    if (status == EXIT_DONE && (fflush(stdout) || ferror(stdout))) {
        fprintf(stderr, "kiln: error: cannot write to standard output: %s\n", strerror(errno));
        return EXIT_FAILED;
    }
    return status;
}
