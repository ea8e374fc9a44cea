"""Any function of arrays, held against a plain one."""
