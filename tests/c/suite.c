#include "suite.h"

#include <stdbool.h>
#include <stdlib.h>

int ws_run_suite(const char *name, const CU_TestInfo *tests)
{
    if (CU_initialize_registry() != CUE_SUCCESS) return EXIT_FAILURE;
    CU_pSuite suite = CU_add_suite(name, NULL, NULL);
    bool passed = suite != NULL;
    for (const CU_TestInfo *test = tests; passed && test->pName; test++)
        passed = CU_add_test(suite, test->pName, test->pTestFunc) != NULL;
    CU_basic_set_mode(CU_BRM_VERBOSE);
    passed = passed && CU_basic_run_tests() == CUE_SUCCESS && CU_get_number_of_failures() == 0;
    CU_cleanup_registry();
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
