/* Gathering what the HTML page shows beyond a job's report. */
#pragma once

#include "jobs/job.h"

typedef struct PageSubject {
    const Model *model; /* if null, the page has only the findings and where they came from */
    Engine *engine;     /* that was judged */
    const Source *reference;
    const Samples *samples; /* of the option "data" */
    const Judge *judge;     /* that gave the verdict; may be null */
} PageSubject;

/* To the file of the option "report". `findings` is not changed. */
Status write_page(Job *job, json_t *findings, const PageSubject *subject, Error *err);
