; Adds up the time between the marks that compiled code passes. One thread is profiled at a time,
; and only it touches the tally. For all others a mark is a load and a branch.

@profiled = internal global i64 0, align 64 ; its pthread_t
@tally = internal global ptr null
@last_slot = internal global i64 0
@slot = internal global i64 0
@since = internal global i64 0

declare i64 @pthread_self()
declare i32 @clock_gettime(i32, ptr)

; From now on, this thread's nanoseconds after mark i go to `tally[i]`. A null tally ends that.
define void @tilestep_tally(ptr %tally, i64 %slots) {
  %self = call i64 @pthread_self()
  %ends = icmp eq ptr %tally, null
  %thread = select i1 %ends, i64 0, i64 %self
  %last = sub i64 %slots, 1
  store ptr %tally, ptr @tally
  store i64 %last, ptr @last_slot
  store i64 0, ptr @slot
  store atomic i64 %thread, ptr @profiled release, align 8
  ret void
}

define void @tilestep_mark(i64 %mark) {
start:
  %time = alloca {i64, i64}
  %thread = load atomic i64, ptr @profiled monotonic, align 8
  %nobody = icmp eq i64 %thread, 0
  br i1 %nobody, label %done, label %identify
identify:
  %self = call i64 @pthread_self()
  %own = icmp eq i64 %self, %thread
  br i1 %own, label %count, label %done
count:
  call i32 @clock_gettime(i32 1, ptr %time) ; CLOCK_MONOTONIC
  %both = load {i64, i64}, ptr %time
  %seconds = extractvalue {i64, i64} %both, 0
  %rest = extractvalue {i64, i64} %both, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  %since = load i64, ptr @since
  %spent = sub i64 %now, %since
  %tally = load ptr, ptr @tally
  %slot = load i64, ptr @slot
  %sum.at = getelementptr i64, ptr %tally, i64 %slot
  %sum = load i64, ptr %sum.at
  %more = add i64 %sum, %spent
  store i64 %more, ptr %sum.at
  %last = load i64, ptr @last_slot
  %next = call i64 @llvm.umin.i64(i64 %mark, i64 %last)
  store i64 %next, ptr @slot
  store i64 %now, ptr @since
  br label %done
done:
  ret void
}
