package farm.model;

/** The type of a tensor's elements. */
public enum DataType {
  INT8(0x008),
  INT16(0x010),
  INT32(0x020),
  INT64(0x040),
  UINT8(0x108),
  UINT16(0x110),
  UINT32(0x120),
  UINT64(0x140),
  FLOAT16(0x210),
  FLOAT32(0x220),
  FLOAT64(0x240),
  BOOL(0x608);

  /** FarmType of the C interface, whose low byte is the size in bits. */
  final int code;

  DataType(int code) {
    this.code = code;
  }

  /** The size of one element. */
  public int getBytes() {
    return (code & 0xff) / 8;
  }

  static DataType of(int code) {
    for (DataType type : values()) {
      if (type.code == code) {
        return type;
      }
    }
    throw new ModelException("The model has a type that Java lacks: " + code + ".");
  }
}
