; The arenas of a library: a call takes one from a free list, or maps a new one, and puts it back.
; So calls are re-entrant, and only the first at each level of concurrency allocates.

@lock = internal global i32 0
@free_list = internal global ptr null

declare ptr @aligned_alloc(i64, i64)
declare i32 @madvise(ptr, i64, i32)
declare void @free(ptr)

define internal void @take_lock() {
start:
  br label %spin
spin:
  %held = atomicrmw xchg ptr @lock, i32 1 acquire
  %mine = icmp eq i32 %held, 0
  br i1 %mine, label %done, label %spin
done:
  ret void
}

define internal ptr @pop() {
start:
  call void @take_lock()
  %head = load ptr, ptr @free_list
  %empty = icmp eq ptr %head, null
  br i1 %empty, label %done, label %unlink
unlink:
  %next = load ptr, ptr %head
  store ptr %next, ptr @free_list
  br label %done
done:
  store atomic i32 0, ptr @lock release, align 4
  ret ptr %head
}

define ptr @tilestep_acquire() {
start:
  %head = call ptr @pop()
  %empty = icmp eq ptr %head, null
  br i1 %empty, label %create, label %reuse
reuse:
  call void @hold(ptr %head)
  ret ptr %head
create:
  %new = call ptr @aligned_alloc(i64 $alignment, i64 $size)
  call void @hold(ptr %new)
  ; MADV_HUGEPAGE. It is only advice, so a refusal does not matter.
  call i32 @madvise(ptr %new, i64 $size, i32 14)
  ret ptr %new
}

define void @tilestep_release(ptr %arena) {
  call void @let_go(ptr %arena)
  call void @take_lock()
  %head = load ptr, ptr @free_list
  store ptr %head, ptr %arena
  store ptr %arena, ptr @free_list
  store atomic i32 0, ptr @lock release, align 4
  ret void
}

define void @tilestep_trim() {
start:
  br label %next
next:
  %head = call ptr @pop()
  call void @free(ptr %head)
  %empty = icmp eq ptr %head, null
  br i1 %empty, label %done, label %next
done:
  ret void
}
