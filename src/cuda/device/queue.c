/* A queue is a CUDA stream: its own, or for a while the caller's. */
#include "cuda/device/device.h"

Status cuda_create_queue(Arena *arena, Device *device, Queue **created, Error *err)
{
    const Driver *driver = &device->driver;
    Queue *queue = *created = NEW(arena, Queue);
    *queue = (Queue){arena_create(arena), driver};
    if (!driver->context)
        return fail(err, KILN_BAD_USAGE, "kernels for a --target can be compiled, but not run");
    driver_enter(driver);
    TRY(driver_check(driver, driver->stream_create(&queue->stream, CUDA_NON_BLOCKING), "create a stream", err));
    driver_own(queue->arena, driver, driver->stream_destroy, queue->own_stream = queue->stream);
    TRY(driver_check(driver, driver->event_create(&queue->handover, CUDA_UNTIMED_EVENT), "create an event", err));
    driver_own(queue->arena, driver, driver->event_destroy, queue->handover);
    return KILN_OK;
}

Status enter_queue(Queue *queue, Error *err)
{
    TRY(driver_check_process(err));
    const Driver *driver = driver_enter(queue->driver);
    if (queue->is_behind)
        TRY(driver_check(driver, driver->stream_follow(queue->stream, queue->handover, 0), "order two streams", err));
    queue->is_behind = false;
    return KILN_OK;
}

/* What the queue does next will wait for all that it has done. A caller who keeps to one stream never involves ours. */
static Status move_to_stream(Queue *queue, Handle stream, Error *err)
{
    const Driver *driver = driver_enter(queue->driver);
    const int result = queue->is_behind ? 0 : driver->event_record(queue->handover, queue->stream);
    queue->is_behind = !result;
    queue->stream = result ? queue->own_stream : stream;
    return driver_check(driver, result, "use the caller's stream", err);
}

/* A graph of the caller's would go on using memory that the context may later give up. */
Status cuda_borrow_stream(Queue *queue, void *stream, Error *err)
{
    int is_capturing = 0;
    TRY(driver_check(queue->driver, driver_enter(queue->driver)->stream_is_capturing(stream, &is_capturing),
                     "use the caller's stream", err));
    return is_capturing ? fail(err, KILN_BAD_USAGE, "the stream is being captured; kiln makes CUDA graphs of its own")
                        : move_to_stream(queue, stream, err);
}

Status cuda_return_stream(Queue *queue, Error *err)
{
    return move_to_stream(queue, queue->own_stream, err);
}

Status cuda_copy(Queue *queue, void *to, const void *from, size_t bytes, Error *err)
{
    TRY(enter_queue(queue, err));
    return driver_check(queue->driver, queue->driver->copy(to, from, bytes, queue->stream), "copy on the GPU", err);
}

Status cuda_upload(Queue *queue, void *to, const void *from, size_t bytes, Error *err)
{
    TRY(enter_queue(queue, err));
    return driver_check(queue->driver, queue->driver->upload(to, from, bytes, queue->stream), "copy to the GPU", err);
}

Status cuda_download(Queue *queue, void *to, const void *from, size_t bytes, Error *err)
{
    TRY(enter_queue(queue, err));
    return driver_check(queue->driver, queue->driver->download(to, from, bytes, queue->stream), "copy from the GPU",
                        err);
}

Status cuda_finish(Queue *queue, Error *err)
{
    TRY(enter_queue(queue, err));
    return driver_check(queue->driver, queue->driver->stream_wait(queue->stream), "finish its work", err);
}

Status cuda_mark(Queue *queue, Error *err)
{
    const Driver *driver = queue->driver;
    TRY(enter_queue(queue, err));
    if (queue->marks == queue->events.count) {
        Handle event;
        TRY(driver_check(driver, driver->event_create(&event, 0), "create an event", err));
        driver_own(queue->arena, driver, driver->event_destroy, event);
        PUSH(queue->arena, queue->events, event);
    }
    return driver_check(driver, driver->event_record(queue->events.items[queue->marks++], queue->stream),
                        "record an event", err);
}

Status cuda_take_marks(Queue *queue, double *milliseconds, Error *err)
{
    const int count = queue->marks;
    queue->marks = 0;
    TRY(cuda_finish(queue, err));
    for (int i = 0; i < count; i++) {
        float interval = 0;
        if (i)
            TRY(driver_check(
                queue->driver,
                queue->driver->event_interval(&interval, queue->events.items[i - 1], queue->events.items[i]),
                "read an event", err));
        milliseconds[i] = i ? milliseconds[i - 1] + interval : 0;
    }
    return KILN_OK;
}
