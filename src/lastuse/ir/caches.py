"""The operators on caches: tensors that one call hands to the next, such as attention's keys and values.

append(cache, new, dim)     `cat([cache, new], dim)`, made by writing `new` behind `cache`. The caller
                            ensures that `dim` is outermost in memory, and that the spare room is private
append_in_store(...)        the same for a cache in a store, which takes no memory
put_in_store(value)         copies a result to a store, for the caller
drop_pages(cache)           takes the pages that a write has touched out of the resident set
blockwise_attention(query, key, value, attn_mask, scale)
                            attention that reads its keys and values from a store, a block at a time
"""

APPEND, APPEND_IN_STORE = "lastuse.append", "lastuse.append_in_store"
PUT_IN_STORE, DROP_PAGES = "lastuse.put_in_store", "lastuse.drop_pages"
BLOCKWISE_ATTENTION = "lastuse.blockwise_attention"
HAND_OVER = "lastuse.store"  # gives the caller the tensor that replaces a donated input
LEAST_BYTES = 64 << 10  # a smaller cache is simply copied, and stays in memory
