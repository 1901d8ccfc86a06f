"""The operations on caches: tensors that one call hands to the next, such as keys and values.

append(cache, new, dim)     `cat([cache, new], dim)`, made by writing `new` behind `cache`. The caller has
                            seen to it that `dim` is outermost in memory, and that nobody sees the room
append_in_store(…)          the same for a cache in a store, which takes no memory
put_in_store(value)         a copy of a result in a store, for the caller
blockwise_attention(query, key, value, attn_mask, scale)   which reads keys and values from a store
drop_pages(cache)           takes what a write has touched out of the resident set
"""

APPEND, APPEND_IN_STORE = "lastuse.append", "lastuse.append_in_store"
PUT_IN_STORE, DROP_PAGES = "lastuse.put_in_store", "lastuse.drop_pages"
BLOCKWISE_ATTENTION = "lastuse.blockwise_attention"
HAND_OVER = "lastuse.store"  # gives the caller the tensor that replaces a donated input
LEAST_BYTES = 64 << 10  # a smaller cache is simply copied, and stays in memory
