/* The size of the CPU's team, on an imagined machine whose cores other programs take and give back. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "cpu/crowding.h"

enum { CORES = 64, WINDOWS_A_SECOND = 50 };

typedef struct Machine {
    TeamLimit limit;
    double now;
} Machine;

/* Gives the number of windows in which the team had more threads than there were free cores, and more than one. */
static int live_through(Machine *machine, int seconds, int busy)
{
    const double wall = 1.0 / WINDOWS_A_SECOND;
    int stalled = 0;
    for (int i = 0; i < seconds * WINDOWS_A_SECOND; i++) {
        const int team = team_size(&machine->limit, CORES), contended = team + busy - CORES;
        const double cores = contended > 0 ? team - contended / 2.0 : team;
        stalled += contended > 0 && team > 1;
        machine->now += wall;
        team_limit_update(&machine->limit, CORES, (Usage){wall, cores * wall, contended > 0 ? 2L * contended : 0},
                          machine->now);
    }
    return stalled;
}

static void test_a_busy_machine_leaves_one_thread_until_it_is_free(void **state)
{
    (void)state;
    Machine machine = {0};
    assert_int_equal(live_through(&machine, 1, 0), 0);
    assert_int_equal(team_size(&machine.limit, CORES), CORES);
    assert_in_range(live_through(&machine, 10, CORES), 1, 3);
    assert_int_equal(team_size(&machine.limit, CORES), 1);
    live_through(&machine, 1, 0);
    assert_int_equal(team_size(&machine.limit, CORES), CORES);
}

static void test_a_larger_team_that_fails_is_seldom_tried(void **state)
{
    (void)state;
    Machine machine = {0};
    assert_in_range(live_through(&machine, 60, CORES - 1), 1, 60 * WINDOWS_A_SECOND / 20);
}

static void test_threads_that_sleep_or_one_busy_core_are_no_crowd(void **state)
{
    (void)state;
    Machine machine = {0};
    team_limit_update(&machine.limit, CORES, (Usage){0.02, 0.02, 0}, 1);
    live_through(&machine, 1, 1);
    assert_int_equal(team_size(&machine.limit, CORES), CORES);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_busy_machine_leaves_one_thread_until_it_is_free),
        cmocka_unit_test(test_a_larger_team_that_fails_is_seldom_tried),
        cmocka_unit_test(test_threads_that_sleep_or_one_busy_core_are_no_crowd),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
