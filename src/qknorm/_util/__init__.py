"""What any program needs: extras, text files, and checks of single values."""
