/* A job's options, written out for a shell. */
#pragma once

#include "jobs/job.h"

/* Whether choose hands the option on to its builds. */
bool is_for_build(const kiln_option_info *option);
/* Those options of the job, after the `own` ones, which are strings by name. */
const char *build_command_line(const Job *job, json_t *own);
/* The command that would do the job again. */
const char *job_command_line(const Job *job);
