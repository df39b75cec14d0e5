/* The main function of a CUnit test file:  WS_SUITE("name", WS_TEST(first), WS_TEST(second)) */
#ifndef WS_TESTS_SUITE_H
#define WS_TESTS_SUITE_H

#include <CUnit/Basic.h>

/* Runs `tests`, which ends with CU_TEST_INFO_NULL, and returns the process's exit status. */
int ws_run_suite(const char *name, const CU_TestInfo *tests);

#define WS_TEST(function) {#function, function}
#define WS_SUITE(name, ...) \
    int main(void) \
    { \
        return ws_run_suite(name, (const CU_TestInfo[]){__VA_ARGS__, CU_TEST_INFO_NULL}); \
    }

#endif
