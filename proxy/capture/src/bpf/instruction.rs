//! The few BPF instructions that rhumb's programs need, encoded as RFC 9669 has them.

use std::os::fd::RawFd;

/// `R0` takes results, `R1` to `R3` arguments, and `R6` must hold the packet for a load from it.
/// A call or a load from the packet overwrites `R0` to `R5`.
#[derive(Clone, Copy)]
pub(super) enum Register {
    R0 = 0,
    R1 = 1,
    R2 = 2,
    R3 = 3,
    R6 = 6,
    R7 = 7,
    R8 = 8,
    /// The end of the stack, which grows down.
    Frame = 10,
}

/// Arithmetic, whose result goes into the first operand.
#[derive(Clone, Copy)]
pub(super) enum Operation {
    Add = 0x00,
    Or = 0x40,
    And = 0x50,
    ShiftLeft = 0x60,
    Move = 0xb0,
}

#[derive(Clone, Copy)]
pub(super) enum Condition {
    Equal = 0x10,
    NotEqual = 0x50,
}

#[derive(Clone, Copy)]
pub(super) enum Width {
    Word = 0x00,
    Half = 0x08,
    Byte = 0x10,
}

const CLASS_LOAD: u8 = 0x00;
const CLASS_STORE_REGISTER: u8 = 0x03;
const CLASS_JUMP: u8 = 0x05;
const CLASS_ARITHMETIC: u8 = 0x07;
const SOURCE_REGISTER: u8 = 0x08;
const MODE_ABSOLUTE: u8 = 0x20;
const MODE_INDIRECT: u8 = 0x40;
const MODE_MEMORY: u8 = 0x60;
const WIDTH_DOUBLE: u8 = 0x18;
const CALL: u8 = 0x80;
const EXIT: u8 = 0x90;
/// In place of a source register, it says that a constant is a map's descriptor.
const MAP_DESCRIPTOR: u8 = 1;
const HELPER_MAP_LOOKUP: i32 = 1;
const HELPER_TAIL_CALL: i32 = 12;

/// A program's instructions so far.
#[derive(Default)]
pub(super) struct Code(pub(super) Vec<[u8; 8]>);

impl Code {
    pub(super) fn constant(&mut self, operation: Operation, to: Register, value: i32) -> &mut Self {
        self.push(CLASS_ARITHMETIC | operation as u8, [to as u8, 0], 0, value)
    }

    pub(super) fn register(
        &mut self,
        operation: Operation,
        to: Register,
        from: Register,
    ) -> &mut Self {
        self.push(
            CLASS_ARITHMETIC | SOURCE_REGISTER | operation as u8,
            [to as u8, from as u8],
            0,
            0,
        )
    }

    /// Loads a big-endian number from the packet into `R0`. If the packet is too short, the program returns 0.
    pub(super) fn load(&mut self, width: Width, offset: i32) -> &mut Self {
        self.push(CLASS_LOAD | MODE_ABSOLUTE | width as u8, [0, 0], 0, offset)
    }

    /// Like [`Self::load`], from `offset` bytes after the position in `start`.
    pub(super) fn load_after(&mut self, width: Width, start: Register, offset: i32) -> &mut Self {
        self.push(CLASS_LOAD | MODE_INDIRECT | width as u8, [0, start as u8], 0, offset)
    }

    /// Stores the low four bytes of `R0` on the stack.
    pub(super) fn store(&mut self, offset: i16) -> &mut Self {
        let registers = [Register::Frame as u8, Register::R0 as u8];
        self.push(CLASS_STORE_REGISTER | MODE_MEMORY | Width::Word as u8, registers, offset, 0)
    }

    /// Skips the next `count` instructions if the condition holds.
    pub(super) fn skip_if(
        &mut self,
        register: Register,
        condition: Condition,
        value: i32,
        count: usize,
    ) -> &mut Self {
        self.push(CLASS_JUMP | condition as u8, [register as u8, 0], count as i16, value)
    }

    /// Looks up the key at `offset` on the stack. `R0` is then 0 if the map lacks it.
    pub(super) fn look_up(&mut self, map: RawFd, offset: i16) -> &mut Self {
        self.map(Register::R1, map)
            .register(Operation::Move, Register::R2, Register::Frame)
            .constant(Operation::Add, Register::R2, offset.into())
            .push(CLASS_JUMP | CALL, [0, 0], 0, HELPER_MAP_LOOKUP)
    }

    /// Leaves this program for the first of an array of programs. If that is missing, this one goes on.
    /// `R1` must still hold the packet.
    pub(super) fn jump_to_first_of(&mut self, array: RawFd) -> &mut Self {
        self.map(Register::R2, array).constant(Operation::Move, Register::R3, 0).push(
            CLASS_JUMP | CALL,
            [0, 0],
            0,
            HELPER_TAIL_CALL,
        )
    }

    /// Returns `R0`.
    pub(super) fn exit(&mut self) -> &mut Self {
        self.push(CLASS_JUMP | EXIT, [0, 0], 0, 0)
    }

    fn map(&mut self, to: Register, map: RawFd) -> &mut Self {
        // A load of eight bytes takes the room of two instructions.
        self.push(CLASS_LOAD | WIDTH_DOUBLE, [to as u8, MAP_DESCRIPTOR], 0, map).push(
            0,
            [0, 0],
            0,
            0,
        )
    }

    fn push(&mut self, opcode: u8, [to, from]: [u8; 2], offset: i16, value: i32) -> &mut Self {
        let registers =
            if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
        let mut instruction = [opcode, registers, 0, 0, 0, 0, 0, 0];
        instruction[2..4].copy_from_slice(&offset.to_ne_bytes());
        instruction[4..].copy_from_slice(&value.to_ne_bytes());
        self.0.push(instruction);
        self
    }
}
