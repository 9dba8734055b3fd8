; Implements what Triton can't express on AMD; vendor.py calls these functions. They are LLVM IR, not assembly, so
; that LLVM picks the cache bits for each scope. The "agent" scope is the whole device, with all of its XCDs.

target triple = "amdgcn-amd-amdhsa"

declare i32 @llvm.amdgcn.s.getreg(i32 immarg)
declare i64 @llvm.amdgcn.s.memrealtime()
declare i64 @llvm.amdgcn.s.memtime()
declare void @llvm.amdgcn.s.sleep(i32 immarg)
declare i32 @llvm.amdgcn.workitem.id.x()

define i32 @kogtune_poll(i64 %address, i32 %wanted, i32 %fallback) alwaysinline {
start:
  %skip = icmp eq i32 %wanted, 0
  br i1 %skip, label %done, label %read
read:
  %pointer = inttoptr i64 %address to ptr addrspace(1)
  %word = load atomic i32, ptr addrspace(1) %pointer syncscope("agent") monotonic, align 4
  br label %done
done:
  %result = phi i32 [ %fallback, %start ], [ %word, %read ]
  ret i32 %result
}

define i32 @kogtune_publish(i64 %address, i32 %wanted, i32 %word) alwaysinline {
start:
  %skip = icmp eq i32 %wanted, 0
  br i1 %skip, label %done, label %write
write:
  %pointer = inttoptr i64 %address to ptr addrspace(1)
  store atomic i32 %word, ptr addrspace(1) %pointer syncscope("agent") monotonic, align 4
  br label %done
done:
  ret i32 0
}

; With no syncscope, the scope is the whole system.
define i32 @kogtune_poll_outside(i64 %address, i32 %wanted, i32 %fallback) alwaysinline {
start:
  %skip = icmp eq i32 %wanted, 0
  br i1 %skip, label %done, label %read
read:
  %pointer = inttoptr i64 %address to ptr addrspace(1)
  %word = load atomic i32, ptr addrspace(1) %pointer monotonic, align 4
  br label %done
done:
  %result = phi i32 [ %fallback, %start ], [ %word, %read ]
  ret i32 %result
}

define i32 @kogtune_publish_outside(i64 %address, i32 %wanted, i32 %word) alwaysinline {
start:
  %skip = icmp eq i32 %wanted, 0
  br i1 %skip, label %done, label %write
write:
  %pointer = inttoptr i64 %address to ptr addrspace(1)
  store atomic i32 %word, ptr addrspace(1) %pointer monotonic, align 4
  br label %done
done:
  ret i32 0
}

define i32 @kogtune_read_constant(i64 %address) alwaysinline {
  %pointer = inttoptr i64 %address to ptr addrspace(4)
  %word = load i32, ptr addrspace(4) %pointer, align 4
  ret i32 %word
}

; A release writes L2 back, and must wait until that is done. LLVM can drop its own wait (see its pull request
; 178316), so these two functions wait in assembly, which it keeps.
define i32 @kogtune_fence(i32 %unused) alwaysinline {
  fence syncscope("agent") release
  call void asm sideeffect "s_waitcnt vmcnt(0)", "~{memory}"()
  fence syncscope("agent") acquire
  ret i32 0
}

; Only thread 0 releases, because Triton gives it the scalar atomic that follows.
define i32 @kogtune_release(i32 %unused) alwaysinline {
start:
  %thread = call i32 @llvm.amdgcn.workitem.id.x()
  %skip = icmp ne i32 %thread, 0
  br i1 %skip, label %done, label %release
release:
  fence syncscope("agent") release
  call void asm sideeffect "s_waitcnt vmcnt(0)", "~{memory}"()
  br label %done
done:
  ret i32 0
}

; Reads a timer that runs at a constant 100 MHz.
define i64 @kogtune_ticks(i32 %unused) alwaysinline {
  %ticks = call i64 @llvm.amdgcn.s.memrealtime()
  ret i64 %ticks
}

define i32 @kogtune_cycles(i32 %unused) alwaysinline {
  %cycles = call i64 @llvm.amdgcn.s.memtime()
  %low = trunc i64 %cycles to i32
  ret i32 %low
}

; Sleeps for up to 64 cycles.
define i32 @kogtune_sleep(i32 %unused) alwaysinline {
  call void @llvm.amdgcn.s.sleep(i32 1)
  ret i32 0
}

; Reads the low four bits of HW_REG_XCC_ID: register 20 | offset 0 << 6 | (4 bits - 1) << 11.
define i32 @kogtune_xcd(i32 %unused) alwaysinline {
  %xcd = call i32 @llvm.amdgcn.s.getreg(i32 6164)
  ret i32 %xcd
}
