
add_library(tvm_runtime SHARED IMPORTED)
set_target_properties(tvm_runtime PROPERTIES
  IMPORTED_LOCATION "${LIBRARIES}/libtvm_runtime.so"
  INTERFACE_INCLUDE_DIRECTORIES "${BUNDLE}/include")

# An app links this and includes model.h. It also gets TVM's runtime, which the class doesn't use.
add_library(tvm_model STATIC model.cc)
set_target_properties(tvm_model PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features(tvm_model PUBLIC cxx_std_17)
target_include_directories(tvm_model PUBLIC "${CMAKE_CURRENT_LIST_DIR}")
target_link_libraries(tvm_model PUBLIC tvm_runtime m ${CMAKE_DL_LIBS})
