#include <string.h>

#include "suite.h"
#include "support/sha256.h"

static void check(const char *piece, int repeats, const char *expected)
{
    ws_sha256 hash = ws_sha256_start();
    for (int i = 0; i < repeats; i++)
        ws_sha256_add(&hash, piece, strlen(piece));
    ws_digest digest = ws_sha256_finish(hash);
    CU_ASSERT_STRING_EQUAL(digest.hex, expected);
}

static void matches_the_published_vectors(void)
{
    check("", 1, "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
    check("abc", 1, "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    check("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq", 1,
          "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
    check("aaaaa", 200000, "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
}

WS_SUITE("sha256", WS_TEST(matches_the_published_vectors))
