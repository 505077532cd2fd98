#pragma once

#include "jobs/job.h"

JobWork tune_job;
