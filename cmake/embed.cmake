# Writes OUTPUT, a C file that defines SYMBOL as the NUL-terminated contents of INPUT.
# Characters, not one string: C promises only 4095 bytes for a literal.
file(READ ${INPUT} hex HEX)
string(REGEX REPLACE "(..)" "'\\\\x\\1'," characters "${hex}")
string(REPLACE "'\\x0a'," "'\\x0a',\n" characters "${characters}")
file(WRITE ${OUTPUT} "const char ${SYMBOL}[] = {\n${characters}0};\n")
